//! Linux as the host while disks change and go missing. The target runs in the guest too.

use downstack_tests::guest::Guest;

#[test]
#[ignore = "needs root, QEMU and Debian's kernel package: cargo xtask test"]
fn linux_never_writes_to_another_disk_and_keeps_one_that_is_offline() {
    let guest = Guest::prepare();
    let scratch = guest.share.path().join("scratch");
    std::fs::File::create(&scratch).unwrap().set_len(256 << 20).unwrap();
    guest.run("disks.sh", &["--disk", scratch.to_str().unwrap()], |_| ());
}
