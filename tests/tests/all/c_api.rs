//! libdownstack, installed and built against as its users would.

use std::path::{Path, PathBuf};
use std::process::Command;

use downstack_tests::{Ran, binary};

pub(crate) fn in_workspace(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(name)
}

/// Installs the library in `prefix`, and builds `source` there. `flags` come after its own.
pub(crate) fn build(prefix: &Path, compiler: &str, source: &str, flags: &[String]) -> Command {
    let mut install = Command::new(in_workspace("crates/c/install"));
    Ran::of(install.arg(prefix).arg(binary("libdownstack.so")), b"").success();
    let mut ask = Command::new("pkg-config");
    ask.env("PKG_CONFIG_PATH", prefix.join("lib/pkgconfig")).args([
        "--cflags",
        "--libs",
        "downstack",
    ]);
    let (own, mut words) = (Ran::of(&mut ask, b"").success(), compiler.split(' '));
    let mut compile = Command::new(words.next().unwrap());
    compile
        .args(words)
        .args(["-Wall", "-Wextra", "-Wpedantic", "-Werror"])
        .arg(in_workspace(source));
    compile.args(own.split_whitespace()).args(flags).arg("-o").arg(prefix.join("program"));
    Ran::of(compile.arg(format!("-Wl,-rpath,{}/lib", prefix.display())), b"").success();
    Command::new(prefix.join("program"))
}

mod needs_root {
    use downstack_client::Read;
    use downstack_testkit::{Script, puppet};
    use downstack_tests::{EXT4, Mounted, Ran, scratch_dir};

    #[test]
    #[ignore = "needs root, to mount: cargo xtask test"]
    fn a_c_program_uses_the_client_and_keeps_its_signals() {
        let (mounted, prefix) = (Mounted::new(EXT4), scratch_dir());
        let object = prefix.path().join("puppet.o");
        std::fs::write(&object, puppet()).unwrap();
        let script = Script::default().read(&[Read { file: 0, offset: 0, len: 4 }]).return_input(4);
        let mut program =
            super::build(prefix.path(), "cc -std=c99", "tests/fixtures/client.c", &[]);
        program.arg(mounted.served.url()).arg(object).arg(mounted.path(""));
        assert_eq!(Ran::of(&mut program, script.query()).success(), "passed\n");
    }
}
