//! `downstack` as a user runs it.

use downstack_tests::{NQN, SECRETS, Served, downstack};
use serde_json::json;

#[test]
fn load_get_and_verify() {
    let served = Served::memory("8MiB");
    let (url, file) = (served.url(), served.path("fruit.csv"));
    downstack(&format!("kv get {url} pear"), b"").fails_with("make one with `downstack kv load`");
    std::fs::write(&file, b"\xef\xbb\xbfkey;value\r\npear;\"a;b\"\r\n\r\nfig;\r\n\0;\xff").unwrap();
    let loaded =
        downstack(&format!("kv load {url} {} --node-size 512 --json", file.display()), b"").json();
    assert_eq!(loaded, json!({ "keys": 3, "height": 1, "node_size": 512, "bytes": 4096 }));
    assert_eq!(downstack(&format!("--json kv info {url}"), b"").json(), loaded);

    for way in ["", "--plain"] {
        assert_eq!(
            downstack(&format!("kv get {url} {way} pear fig pear"), b"").success(),
            "a;b\n\na;b\n"
        );
        assert_eq!(downstack(&format!("kv get {url} {way} --hex 00"), b"").success(), "ff\n");
        let absent = downstack(&format!("kv get {url} {way} key pear"), b"");
        assert_eq!(
            (absent.code, &*absent.out, &*absent.err),
            (Some(1), "a;b\n", "not found: \"key\"\n")
        );
    }
    let rows = downstack(&format!("kv get {url} --json pear no"), b"");
    assert_eq!(
        (rows.code, rows.out.trim()),
        (Some(1), r#"[{"key":"pear","value":"a;b"},{"key":"no","value":null}]"#)
    );

    let report = downstack(&format!("kv verify {url} {} --json", file.display()), b"").json();
    assert_eq!((&report["mismatches"], &report["pushed_down"]), (&json!(0), &json!(true)));
    for other in [&b"pear\tx\nfig\t\n\0\t\xff"[..], b"fig\t"] {
        assert_eq!(downstack(&format!("kv verify {url} -"), other).code, Some(1));
    }
}

#[test]
fn a_file_that_is_refused_leaves_the_store_as_it_was() {
    let served = Served::memory("8MiB");
    let load = |flags: &str, input: &[u8]| {
        downstack(&format!("kv load {} - {flags}", served.url()), input)
    };
    let get = || downstack(&format!("kv get {} b", served.url()), b"");
    load("", b"b\told\n").success();
    let repeated = b"b\t1\na\t2\n\nb\t3\n";
    load("", repeated).fails_with(
        "standard input: line 4: the key \"b\" is also on line 1; choose one with --duplicates",
    );
    load("", b"").fails_with("--allow-empty");
    load("", b"a;1,5\nb;2,5\n")
        .fails_with("line 1: the columns could be separated by ',' or by ';'");
    load("--node-size 512", &[&[b'k'; 457][..], b"\t1"].concat()).fails_with(
        "line 1: the key has 457 bytes, and the limit with this node size is 456; use a larger",
    );
    load("--node-size 1000", b"b\t1").fails_with("a power of two");
    load("--temp-dir /nonexistent", b"b\t1").fails_with("--temp-dir");
    assert_eq!(get().success(), "old\n");

    for (which, value) in [("first", "1\n"), ("last", "3\n")] {
        load(&format!("--duplicates {which}"), repeated).success();
        assert_eq!(get().success(), value);
    }
    load("--allow-empty", b"").success();
    assert_eq!(get().code, Some(1));
}

#[test]
fn benchmarks_report_their_figures_and_destroy_nothing_by_accident() {
    let served = Served::memory("8MiB");
    let bench = |words: &str| {
        downstack(&format!("bench {words} {} --seconds 0.1 --depth 4 --json", served.url()), b"")
    };
    for pattern in ["randwrite", "write", "randread"] {
        let report = bench(&format!("io --pattern {pattern}")).json();
        assert!(
            report["ops_per_second"].as_f64() > Some(0.0)
                && report["p99_us"].as_f64() >= report["p50_us"].as_f64()
        );
    }
    bench("io --size 100").fails_with("a multiple of the block size");

    let rows: String = (0..2000).map(|index| format!("key{index}\t{index}\n")).collect();
    assert_eq!(
        downstack(&format!("kv load {} - --node-size 512 --json", served.url()), rows.as_bytes())
            .json()["height"],
        3
    );
    for (way, round_trips) in [("kv", 1.0), ("kv --plain", 3.0)] {
        let report = bench(way).json();
        assert_eq!(
            (&report["reads_per_op"], &report["round_trips_per_op"]),
            (&json!(3.0), &json!(round_trips))
        );
    }
    bench("io --pattern write")
        .fails_with("holds a Downstack key-value store, which writing would destroy; --force");
    bench("kv").success();
    bench("io --pattern write --force").success();
}

#[test]
fn a_secret_comes_from_a_file() {
    let served = Served::start(&format!(
        "subsystem = [{{ nqn = '{NQN}', namespace = [{{ memory = '1MiB' }}], host = [{{ nqn = 'me', secret = '{}' }}] }}]",
        SECRETS[1]
    ));
    let load = |flags: &str| downstack(&format!("kv load {} - {flags}", served.url()), b"a\t1");
    std::fs::write(served.path("secret"), format!("{}\n", SECRETS[1])).unwrap();
    load("--host-nqn you").fails_with("offers no subsystem to host you");
    load("--host-nqn me").fails_with("no secret was given");
    load(&format!(
        "--host-nqn me --header-digest --data-digest --secret-file {}",
        served.path("secret").display()
    ))
    .success();
}
