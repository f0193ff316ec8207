//! The same under Linux 6.12, whose verifier refuses much that later ones accept.

use downstack_tests::guest::Guest;

#[test]
#[ignore = "needs root, QEMU and Debian's kernel package: cargo xtask test"]
fn every_shipped_function_loads_and_an_unprivileged_target_runs_one() {
    Guest::prepare().run_tests("functions::needs_root::daemons::", &[]);
}
