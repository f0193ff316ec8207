//! Files as people save them give the same rows, or an error that names the line and the flag.

use downstack_kv::input::{Column, Format, InputError, Reader};
use proptest::collection::vec;
use proptest::prelude::*;

type Rows = Vec<(Vec<u8>, Vec<u8>)>;

fn read_with(text: &[u8], change: impl FnOnce(&mut Format)) -> Result<Rows, InputError> {
    let (mut format, mut rows) = (Format::default(), Rows::new());
    change(&mut format);
    let mut reader = Reader::new(text, &format)?;
    while let Some(row) = reader.next_row()? {
        rows.push((row.key.to_vec(), row.value.to_vec()));
    }
    Ok(rows)
}

fn rows(pairs: &[(&str, &str)]) -> Rows {
    pairs.iter().map(|(key, value)| (key.as_bytes().to_vec(), value.as_bytes().to_vec())).collect()
}

#[test]
fn every_usual_form_gives_the_same_rows() {
    let utf16 = |order: fn(u16) -> [u8; 2]| {
        "\u{feff}pear\t1\r\nfig\t22\r\nçay\t3".encode_utf16().flat_map(order).collect::<Vec<_>>()
    };
    let texts = [
        "pear\t1\nfig\t22\nçay\t3\n",
        "pear,1\r\nfig,22\r\nçay,3",
        "pear;1\rfig;22\rçay;3\r",
        "\u{feff}key|value\npear|1\nfig|22\nçay|3\n",
        "\n\n\"pear\",\"1\"\r\n\r\n  \n\"fig\",22\n,\nçay,\"3\"",
        "\u{feff}\"Value\";\"Key\"\n1;pear\n22;fig\n3;çay\n;\n;\n",
        "sep=;\r\npear;1\r\nfig;22\r\nçay;3\r\n",
        "pear,1\r\r\nfig,22\r\r\nçay,3\r\r\n",
        "pear,1\rfig,22\r\nçay,3\r\n",
        "userId,fullName\npear,1\nfig,22\nçay,3",
        "pear,1,,\nfig,22,,\nçay,3,,\n",
        "name,count\npear,1\nfig,22\nçay,3\n",
        ",key,value\n0,pear,1\n1,fig,22\n2,çay,3\n",
    ];
    for text in texts
        .map(|text| text.as_bytes().to_vec())
        .into_iter()
        .chain([utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)])
    {
        let found = read_with(&text, |_| ()).map_err(|error| error.to_string());
        assert_eq!(
            found,
            Ok(rows(&[("pear", "1"), ("fig", "22"), ("çay", "3")])),
            "{}",
            text.escape_ascii()
        );
    }
}

#[test]
fn data_that_looks_like_syntax_is_kept() {
    let text = b"a\tx, y; z\nb\t{\"k\": \"v\"}\nc\t\nd\t 5\" nail \n\te\nk\tv\n";
    let expected = [
        ("a", "x, y; z"),
        ("b", "{\"k\": \"v\"}"),
        ("c", ""),
        ("d", " 5\" nail "),
        ("", "e"),
        ("k", "v"),
    ];
    assert_eq!(read_with(text, |_| ()).unwrap(), rows(&expected));
    assert_eq!(
        read_with(b"a,\"x\"\"y\r\nz,\"\nb,c\n", |_| ()).unwrap(),
        rows(&[("a", "x\"y\r\nz,"), ("b", "c")])
    );
    assert_eq!(read_with(b"\xff\0\t\xe9\n", |_| ()).unwrap(), [(vec![0xff, 0], vec![0xe9])]);
}

#[test]
fn a_doubtful_file_names_its_line_and_the_flag_that_settles_it() {
    /// The text, the line and the flag in its error, what that flag does, and the first row then.
    type Case = (&'static str, u64, &'static str, fn(&mut Format), (&'static str, &'static str));
    let cases: [Case; _] = [
        ("a;1,5\nb;2,5\n", 1, "--delimiter", |it| it.delimiter = Some(b';'), ("a", "1,5")),
        ("a;1,5\nb;2,5;\nc;3,5\n", 1, "--delimiter", |it| it.delimiter = Some(b';'), ("a", "1,5")),
        ("a\t\"1\nb\t2\"\n", 1, "--quotes", |it| it.quotes = Some(true), ("a", "1\nb\t2")),
        (
            "Prices, March\n,\nvalue,key\n1,a\n",
            1,
            "--skip-lines 2",
            |it| it.skip_lines = 2,
            ("a", "1"),
        ),
        ("# made by x,do not edit\na,b\n", 1, "--skip-lines", |it| it.skip_lines = 1, ("a", "b")),
        ("Report,\na,b\nc,d\n", 1, "--skip-lines", |it| it.skip_lines = 1, ("a", "b")),
        ("id,sha256\n1,ab\n2,cd\n", 1, "--header", |it| it.header = Some(true), ("1", "ab")),
        ("key,value\na, x\nb, y\n", 2, "--trim", |it| it.trim = Some(true), ("a", "x")),
        ("a=1\nb=2\n", 1, "--delimiter", |it| it.delimiter = Some(b'='), ("a", "1")),
        ("\nfruit,weight\na,1\nb,2\n", 2, "--header", |it| it.header = Some(true), ("a", "1")),
        ("name,title\na,b\n", 1, "--no-header", |it| it.header = Some(false), ("name", "title")),
        ("Prices\n\na,1\nb,2\n", 1, "--skip-lines", |it| it.skip_lines = 1, ("a", "1")),
        ("a, \"1\"\nb, 2\n", 1, "--trim", |it| it.trim = Some(true), ("a", "1")),
        ("a\t1\nb\t\"hi\" she said\n", 2, "--no-quotes", |it| it.quotes = Some(false), ("a", "1")),
        ("a,\"1\nb,2\n", 1, "--no-quotes", |it| it.quotes = Some(false), ("a", "\"1")),
        (
            "x,y,z\n1,2,3\n4,5,6\n",
            1,
            "--header",
            |it| {
                (it.key_column, it.value_column) =
                    (Some(Column::Name("Z".into())), Some(Column::Number(1)))
            },
            ("3", "1"),
        ),
    ];
    for (text, line, flag, settle, first) in cases {
        let error = read_with(text.as_bytes(), |_| ()).unwrap_err();
        assert!(error.line() == line && error.to_string().contains(flag), "{text:?}: {error}");
        assert_eq!(read_with(text.as_bytes(), settle).unwrap()[..1], rows(&[first]), "{text:?}");
    }
}

#[test]
fn a_broken_file_is_refused_at_its_line() {
    let endless = [b"a,b\nc,\"".as_slice(), &vec![b'x'; 18 << 20]].concat();
    let cases: [(&[u8], &str); _] = [
        (b"a,\"1\n1\"\nb,2\nc\n", "line 4: this row has 1 column"),
        (b"a,1\n\xef\xbb\xbfb,2\n", "line 2: this row starts with a byte-order mark"),
        (b"a,1\nb,2\nc,1,000\n", "line 3: this row has 3 columns"),
        (b"1,2,3\n4,5,6\n", "line 1: there are 3 columns; choose two with --key-column"),
        (b"key,value\na,1\nkey,value\n", "line 3: this row repeats the header"),
        (b"\x1f\x8b\x08\0\0\t\0", "line 1: this is compressed with gzip"),
        (b"a\0\t\0b\0\n\0", "line 1: this looks like UTF-16"),
        (&endless, "line 2: a quote is opened and never closed"),
    ];
    for (text, why) in cases {
        let error = read_with(text, |_| ()).unwrap_err().to_string();
        assert!(error.starts_with(why), "{error}");
    }
}

#[test]
fn what_was_decided_silently_is_noted() {
    let text = format!("pear\tgreen\n fig\t1\n{}last\t\"x\"\n", "a\tb\n".repeat(2000));
    let mut reader = Reader::new(text.as_bytes(), &Format::default()).unwrap();
    while reader.next_row().unwrap().is_some() {}
    let expected =
        ["line 1 is loaded as a row", "as on line 2, are kept", "as on line 2003, are removed"];
    assert!(
        reader.notes().len() == 3
            && reader.notes().iter().zip(expected).all(|(note, text)| note.contains(text))
    );
}

#[test]
fn choosing_one_column_never_makes_it_both() {
    let swapped = rows(&[("red", "apple")]);
    let text = b"key,value\napple,red\n";
    assert_eq!(
        read_with(text, |it| it.key_column = Some(Column::Name("value".into()))).unwrap(),
        swapped
    );
    assert_eq!(read_with(text, |it| it.value_column = Some(Column::Number(1))).unwrap(), swapped);
}

#[test]
fn a_first_row_may_be_larger_than_the_sample() {
    let large = "line\n".repeat(500_000);
    let choose = |it: &mut Format| {
        (it.key_column, it.value_column) = (Some(Column::Number(1)), Some(Column::Number(3)))
    };
    let found = read_with(format!("a,x,\"{large}\"\nb,y,small").as_bytes(), choose).unwrap();
    assert!(found == rows(&[("a", &large), ("b", "small")]));
}

#[test]
fn a_quoted_delimiter_is_not_taken_for_the_files() {
    assert_eq!(
        read_with(b"a,\"x;y\"\nb,\"z;w\"\n", |_| ()).unwrap(),
        rows(&[("a", "x;y"), ("b", "z;w")])
    );
    assert_eq!(
        read_with(b"key;value\na;1,5\nb;2,5\n", |_| ()).unwrap(),
        rows(&[("a", "1,5"), ("b", "2,5")])
    );
}

proptest! {
    #[test]
    fn quoted_bytes_come_back_whole(
        table in vec((vec(prop::sample::select(b"a\0\xff\"\r\n\t,; ".to_vec()), 0..8), vec(any::<u8>(), 0..20)), 1..20),
        delimiter in prop::sample::select(b"\t,;".to_vec()),
        newline in prop::sample::select(vec!["\n", "\r\n"]),
    ) {
        let table: Rows = table.into_iter().map(|(key, value)| ([b"k", &key[..]].concat(), value)).collect();
        let quote = |field: &[u8]| [b"\"", &field.split(|&byte| byte == b'"').collect::<Vec<_>>().join(&b"\"\""[..])[..], b"\""].concat();
        let lines = table.iter().map(|(key, value)| [&quote(key)[..], &[delimiter], &quote(value), newline.as_bytes()].concat());
        let found = read_with(&lines.collect::<Vec<_>>().concat(), |it| (it.delimiter, it.header, it.trim, it.quotes) = (Some(delimiter), Some(false), Some(false), Some(true)));
        prop_assert_eq!(found?, table);
    }

    #[test]
    fn any_text_gives_rows_or_an_error_on_one_of_its_lines(text in vec(prop::sample::select(b"k1\"\r\n\t,; ".to_vec()), 0..60)) {
        let lines = text.iter().filter(|byte| b"\r\n".contains(byte)).count() + 1;
        let reached = read_with(&text, |_| ()).map_or_else(|error| error.line() as usize, |rows| rows.len());
        prop_assert!(reached <= lines);
    }
}
