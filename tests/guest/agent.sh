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
# Emulation is slow, so tests that do not depend on the kernel's version run on the host alone.
"$SHARE/tests" --ignored --list >listed
skips=()
while read -r name; do
    grep -qx "agent::needs_root::$name: test" listed
    step "left out: $name"
    skips+=("--skip=agent::needs_root::$name")
done <"${BASH_SOURCE%/*}/agent-left-out.txt"
"$SHARE/tests" --ignored agent::needs_root --test-threads 1 "${skips[@]}" | tee log
grep -Eq ' [1-9][0-9]* passed' log
step "done"
