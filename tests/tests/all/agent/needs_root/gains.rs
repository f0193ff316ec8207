//! The benchmark's cases, in small.

use downstack_control::agent::State;
use downstack_tests::lab::{Group, Lab, MIB, Workload};

use super::rule;

const MAILBOX_BYTES: u64 = size_of::<downstack_policy::eviction::runtime::abi::Mailbox>() as u64;

/// Takes the steps, and says what the last one fetched.
fn last_of(workload: &mut Workload, steps: &[&str]) -> f64 {
    steps.iter().map(|step| workload.step(step)).collect::<Vec<_>>()[steps.len() - 1]
}

/// The same in a new workload, on files that start cold.
fn cold(lab: &Lab, group: &Group, steps: &[&str]) -> f64 {
    ["data", "other"].into_iter().filter(|it| lab.path(it).exists()).for_each(|it| lab.chill(it));
    last_of(&mut group.workload(), steps)
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn two_cgroups_each_gain_by_their_own_policy_and_one_was_warm() {
    const ZIPF: [&str; 2] = ["zipf data 80000", "zipf data 40000"];
    const WINDOWS_MAX: usize = 16;
    let lab = Lab::open();
    lab.file("loop", 46);
    lab.file("data", 160);
    let (looping, skewed) = (lab.group("loop", 32), lab.group("skewed", 16));
    let by_kernel = cold(&lab, &lab.group("kernel", 16), &ZIPF);
    lab.chill("data");
    // The policy covers the cgroups beneath its own.
    let (mut scans, mut gets) = (looping.child("inner").workload(), skewed.workload());
    gets.step("uniform data 6000");

    let _agent = lab.agent(&(rule("loop", "mru", "") + &rule("skewed", "s3fifo", "")));
    lab.until("loop", State::Idle);
    let warm = lab.until("skewed", State::Watching);
    assert!(warm.tracked_bytes > 12 * MIB, "{warm:?}");
    assert!(warm.map_bytes < 16 * MIB / 50 + MAILBOX_BYTES, "{warm:?}");
    scans.begin("scan loop 10");
    let mut by_policy = last_of(&mut gets, &ZIPF);
    // In so small a cgroup, headroom that grew on a busy machine takes the gain until it shrinks.
    for _ in 0..WINDOWS_MAX {
        if by_policy >= 0.97 * by_kernel {
            by_policy = gets.step(ZIPF[1]);
        }
    }
    assert!(by_policy < 0.97 * by_kernel, "{by_policy} against {by_kernel}");
    let fetched = scans.finish();
    assert!(fetched < 0.5 * 460.0, "{fetched}");
    for status in ["loop", "skewed"].map(|name| lab.status(name)) {
        assert!(status.totals.policy_share.unwrap() > 0.5, "{status:?}");
    }
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn classes_keep_scans_and_writes_from_pushing_gets_out() {
    let lab = Lab::open();
    lab.file("data", 12);
    lab.file("other", 64);
    let by_thread = "class = [{ number = 1, threads = ['sc?n', 'writ*'] }]";
    let by_file = "class = [{ number = 2, files = ['*/other'] }]";
    let cases = [
        ("get-scan", by_thread, "scan"),
        ("fifo:filter=2", by_file, "scan"),
        ("fifo:filter=1", by_thread, "write"),
        ("fifo", "", "scan"),
    ];
    let groups: Vec<_> = (0..cases.len()).map(|at| lab.group(&at.to_string(), 32)).collect();
    let rules = cases.iter().enumerate().map(|(at, it)| rule(&at.to_string(), it.0, it.1));
    let _agent = lab.agent(&rules.collect::<String>());
    let fetched: Vec<_> = cases
        .iter()
        .enumerate()
        .map(|(at, (_, _, work))| {
            lab.until(&at.to_string(), State::Idle);
            let beside = format!("beside {work} other 8");
            cold(&lab, &groups[at], &[&beside, "uniform data 12000", "uniform data 4000"])
        })
        .collect();
    assert!(fetched[..3].iter().all(|&it| it < 0.5 * fetched[3]), "{fetched:?}");
}
