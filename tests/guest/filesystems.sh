# Filesystems on file namespaces, with the target reloaded and killed beneath them.
source "${BASH_SOURCE%/*}/lib.sh"
modprobe xfs
nqn=nqn.test:disk
connect $nqn
ext4=$(eventually disk $nqn 1)
xfs=$(eventually disk $nqn 2)

step "XFS on 4096-byte blocks"
mkfs.xfs -q "$xfs"
mount "$xfs" /run/mnt
job direct 32m
job buffered 8m --direct=0 --bsrange=4k-64k --fsync=16
umount /run/mnt
says "No modify flag" sh -c "xfs_repair -n $xfs 2>&1"

step "ext4 on 512-byte blocks"
mkfs.ext4 -q "$ext4"
mount "$ext4" /run/mnt
job direct 48m
job buffered 8m --direct=0 --bsrange=4k-64k --fsync=16

step "fstrim gives the room back"
ask before-trim
rm /run/mnt/direct.*
sync
fstrim /run/mnt
ask after-trim

step "a namespace is grown, one is added and one is removed"
ask grow
has_grown() { (($(blockdev --getsize64 "$ext4") == 512 << 20)); }
eventually has_grown
eventually disk $nqn 3
eventually refused disk $nqn 2 >/dev/null
resize2fs "$ext4"
(($(df --output=size -m /run/mnt | tail -n 1) > 400))
no_kernel_complaints

for signal in kill terminate; do
    step "$signal and restart under a busy filesystem"
    dmesg --clear
    rm -f stop
    (until [[ -e stop ]]; do job $signal 16m --bsrange=4k-128k --fsync=32; done) &
    busy=$!
    eventually test -s /run/mnt/$signal.0.0
    sleep 2
    ask $signal
    eventually kernel_says 'Successfully reconnected'
    touch stop
    wait $busy
done

step "the filesystem is clean and the data is whole"
umount /run/mnt
e2fsck -fn "$ext4"
mount "$ext4" /run/mnt
job buffered 8m --bsrange=4k-64k --verify_only
job kill 16m --bsrange=4k-128k --verify_only
job terminate 16m --bsrange=4k-128k --verify_only
umount /run/mnt
nvme disconnect-all
