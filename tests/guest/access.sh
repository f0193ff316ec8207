# The steps in docs/access.md that change a host's secrets, and then who gets in through loopback.
source "${BASH_SOURCE%/*}/lib.sh"
nqn=nqn.test:disk

connect $nqn --dhchap-secret "${secrets[0]}" --dhchap-ctrl-secret "${secrets[1]}"
device=$(eventually disk $nqn 1)
controller=$(echo /sys/class/nvme/nvme*)
mkfs.ext4 -q "$device"
mount "$device" mnt
head -c 65536 /dev/urandom >data

# works NAME: the filesystem takes a new file, and gives back every earlier one.
works() {
    local file
    dd if=data of="mnt/file-$1" bs=64k oflag=direct conv=fsync status=none
    for file in mnt/file-*; do dd if="$file" bs=64k iflag=direct status=none | cmp - data; done
}

reconnect() {
    local before
    before=$(<"$controller/cntlid")
    nvme reset "/dev/${controller##*/}"
    [[ $(<"$controller/state") == live && $(<"$controller/cntlid") != "$before" ]]
}

# change ROUND SECRET CONTROLLER_SECRET AFTER_EACH_STEP
change() {
    ask "both-$1"
    $4
    works "$1-both"
    echo "$2" >host.key
    echo "$3" >controller.key
    grep -q live "$controller/state" &&
        cat host.key >"$controller/dhchap_secret" &&
        cat controller.key >"$controller/dhchap_ctrl_secret"
    ask "proved-$1"
    $4
    works "$1-proved"
    ask "new-$1"
    $4
    works "$1-new"
}

step "new secrets, with a reconnect after each step"
change 1 "${secrets[1]}" "${secrets[2]}" reconnect

step "and again, without losing the connection"
first=$(<"$controller/cntlid")
change 2 "${secrets[0]}" "${secrets[1]}" true
[[ $(<"$controller/cntlid") == "$first" ]]
reconnect
works last
umount mnt
e2fsck -fn "$device"
refused grep -E 'error recovery|Removing ctrl|Buffer I/O|-fs error|WARNING|BUG' <(dmesg)
nvme disconnect-all

step "the kernel's host gets into a target that another user runs on loopback"
# as USER PROGRAM [ARGUMENT]...: the build folder may be out of that user's reach.
as() { exec setpriv --reuid "$1" --regid "$1" --clear-groups /proc/self/fd/3 "${@:3}" 3<"$(command -v "$2")"; }
nqn=nqn.test:local
as 1 downstack-target --memory 8MiB --nqn $nqn --listen 127.0.0.1:4420 --listen '[::1]:4420' >urls &
target=$!
eventually test -s urls
says $nqn nvme discover -t tcp -a 127.0.0.1 -s 4420 "${identity[@]}"
for way in 127.0.0.1 "127.0.0.1 --host-iface lo" ::1; do
    read -r address options <<<"$way"
    # shellcheck disable=SC2086
    connect $nqn $options
    device=$(eventually disk $nqn 1)
    controller=$(echo /sys/class/nvme/nvme*)
    # A kernel thread makes the sockets of a reconnect.
    reconnect
    dd if=data of="$device" bs=64k oflag=direct status=none
    nvme disconnect -n $nqn
done
grep -q '^tcp_diag ' /proc/modules
kill $target
wait $target
