# The agent's tests, on a real disk and beneath the root of cgroup v2.
. "${BASH_SOURCE%/*}/lib.sh"

modprobe -a loop xfs
mkfs.ext4 -q /dev/vda
mount /dev/vda mnt
says 0x0007 cat /sys/kernel/mm/lru_gen/enabled

step "with no systemd, a run needs a parent that passes on the controller"
says 'give --parent' bash -c '! downstack run --policy kernel --memory 32MiB -- true 2>&1'
echo +memory >/sys/fs/cgroup/cgroup.subtree_control

step "the tests"
export DOWNSTACK_BINARIES_BUILT=1 DOWNSTACK_TEST_DISK=/run/mnt
# Emulation is slow, and these do not depend on the kernel.
skipped=(a_faulty_policy policies_are_set have_one_owner keeps_its_streams another_user size_limit
    a_recorder_that_is_killed auto_leaves classes_keep_scans)
"$SHARE/tests" --ignored agent::needs_root --test-threads 1 "${skipped[@]/#/--skip=}" | tee log
grep -Eq ' [1-9][0-9]* passed' log
step "done"
