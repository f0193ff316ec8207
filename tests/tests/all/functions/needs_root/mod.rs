//! The kernel engine.

mod daemons;
mod engines;

use downstack_tests::{downstack, scratch_dir};

use super::needs_clang::{compile, object_of};
use crate::c_api::in_workspace;

#[test]
#[ignore = "needs root and clang: cargo xtask test"]
fn the_verifier_takes_the_example_and_names_the_line_that_it_refuses() {
    let folder = scratch_dir();
    let object = compile(&in_workspace("examples/function/list.c"), &folder.path().join("list.o"));
    assert!(
        downstack(&format!("function check --kernel {object}"), b"")
            .success()
            .contains("verifier followed")
    );
    let object =
        object_of(folder.path(), "", "ds_fail(frame, frame->input[frame->info.input_len]);");
    let ran = downstack(&format!("function check --kernel {object}"), b"");
    assert!(
        ran.code == Some(1) && ran.out.contains("f.c:4") && ran.out.lines().count() == 2,
        "{ran:?}"
    );
}
