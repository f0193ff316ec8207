# The kernel's own target: first for our client, then replaced by ours under a filesystem, and back.
source "${BASH_SOURCE%/*}/lib.sh"
modprobe -a nvmet-tcp configfs
mount -t configfs configfs /sys/kernel/config
nvmet=/sys/kernel/config/nvmet
address=127.0.0.1

# subsystem NQN PATH
subsystem() {
    mkdir -p "$nvmet/subsystems/$1/namespaces/7"
    echo "$2" >"$nvmet/subsystems/$1/namespaces/7/device_path"
}

# port ID ADDRESS PORT NQN
port() {
    local port=$nvmet/ports/$1
    echo 1 >"$nvmet/subsystems/$4/namespaces/7/enable"
    mkdir "$port"
    echo tcp >"$port/addr_trtype"
    echo ipv4 >"$port/addr_adrfam"
    echo "$2" >"$port/addr_traddr"
    echo "$3" >"$port/addr_trsvcid"
    ln -s "$nvmet/subsystems/$4" "$port/subsystems/"
}

# listed NQN HOST HASH GROUP
listed() {
    mkdir "$nvmet/hosts/$2"
    echo "${secrets[1]}" >"$nvmet/hosts/$2/dhchap_key"
    echo "${secrets[2]}" >"$nvmet/hosts/$2/dhchap_ctrl_key"
    echo "hmac($3)" >"$nvmet/hosts/$2/dhchap_hash"
    echo "$4" >"$nvmet/hosts/$2/dhchap_dhgroup"
    ln -s "$nvmet/hosts/$2" "$nvmet/subsystems/$1/allowed_hosts/"
}

# hold DD_OPERAND...: starts one direct transfer, and waits until it waits for a target. Huge pages
# let it go out as one command.
hold() {
    GLIBC_TUNABLES=glibc.malloc.hugetlb=2 dd "$@" count=1 conv=notrunc status=none &
    held+=($!)
    eventually grep -q iomap_dio_rw /proc/$!/stack
}

# released: every transfer that was held must succeed.
released() {
    local pid
    for pid in "${held[@]}"; do wait "$pid"; done
    held=()
}

# holds FILE SIZE PATTERN: the file on the disk starts with that much of the pattern.
holds() { cmp -n "$2" "$3" <(dd if="$1" bs=1M iflag=direct status=none); }

step "our client against nvmet"
subsystem nqn.test:theirs /dev/vda
listed nqn.test:theirs nqn.test:host sha256 null
listed nqn.test:theirs nqn.test:careful sha512 ffdhe3072
port 1 10.0.2.15 4421 nqn.test:theirs
ask client
rm $nvmet/ports/1/subsystems/*
rmdir $nvmet/ports/1
echo 0 >$nvmet/subsystems/nqn.test:theirs/namespaces/7/enable

step "a filesystem on nvmet"
nqn=nqn.test:moved
subsystem $nqn /dev/vdb
echo "Old model" >$nvmet/subsystems/$nqn/attr_model
echo 01234567-89ab-cdef-0123-456789abcdef >$nvmet/subsystems/$nqn/namespaces/7/device_nguid
listed $nqn $host sha384 ffdhe2048
port 2 $address 4420 $nqn
connect $nqn --dhchap-secret "${secrets[1]}" --dhchap-ctrl-secret "${secrets[2]}" --queue-size 1024
device=$(eventually disk $nqn 7)
mkfs.ext4 -q "$device"
# With lazytime, overwriting a file does not wait for the journal.
mount -o lazytime "$device" /run/mnt
job before 8m
identity_of() { nvme ns-descs "$device" | grep -E '^(uuid|nguid)' | sort; nvme id-ctrl "$device" | grep -E '^(sn|mn|subnqn) '; }
before=$(identity_of)

# nvmet names no limit on a command and takes 4 MiB. The host keeps that for what it holds in a move.
path=$(echo /sys/class/nvme/nvme*/nvme*c*n*)
controller=${path%/*}
says '^1023$' cat "$controller/sqsize"
for block in "$path" "/sys/block/${device##*/}"; do echo 4096 >"$block/queue/max_sectors_kb"; done
echo 24 >/proc/sys/vm/nr_hugepages
head -c 4M /dev/urandom >old
tr '\000-\377' '\001-\377\000' <old >new
sizes=(1280K 4M)
for size in "${sizes[@]}"; do head -c "$size" old >"/run/mnt/write-$size"; done
cp old /run/mnt/read
sync
issued=/sys/kernel/tracing/events/block/block_rq_issue
echo 'bytes > 1048576' >$issued/filter
(until [[ -e stop ]]; do job during 4m --bsrange=4k-64k; done) &
busy=$!

step "import it, stop nvmet and start ours"
downstack-target --import-nvmet >target.toml
downstack-target --config target.toml --check
rm $nvmet/ports/2/subsystems/*
echo 0 >$nvmet/subsystems/$nqn/namespaces/7/enable
eventually grep -q connecting "$controller/state"
for size in "${sizes[@]}"; do hold if=new of="/run/mnt/write-$size" bs="$size" oflag=direct; done
hold if=/run/mnt/read of=read bs=4M iflag=direct
echo 1 >$issued/enable
downstack-target --config target.toml &
target=$!
eventually kernel_says 'Successfully reconnected'
released
sleep 2
touch stop
wait $busy

step "the host sees the same disk"
[[ $(identity_of) == "$before" ]]
says '^fr +: 0\.' nvme id-ctrl "$device"
job before 8m --verify_only

step "its long commands were served, and so is a full queue"
for command in 'WS? 1310720' 'WS? 4194304' 'R 4194304'; do
    says "$command " cat /sys/kernel/tracing/trace
done
for size in "${sizes[@]}"; do holds "/run/mnt/write-$size" "$size" new; done
cmp old read
says '^1023$' cat "$controller/sqsize"
job deep 4m --bsrange=4k-4k --iodepth=1024 --iodepth_batch=1024

step "back to nvmet"
kill $target
wait $target
eventually grep -q connecting "$controller/state"
hold if=old of=/run/mnt/write-4M bs=4M oflag=direct
echo 1 >$nvmet/subsystems/$nqn/namespaces/7/enable
ln -s $nvmet/subsystems/$nqn $nvmet/ports/2/subsystems/
released
holds /run/mnt/write-4M 4M old
umount /run/mnt
e2fsck -fn "$device"
nvme disconnect-all
rm $nvmet/ports/2/subsystems/*
echo 0 >$nvmet/subsystems/$nqn/namespaces/7/enable
refused grep -E 'identifiers changed|Buffer I/O|-fs error|WARNING|BUG' <(dmesg)

step "a mounted device is refused"
mount /dev/vdb /run/mnt
says 'it is mounted' sh -c '! downstack-target --file /dev/vdb 2>&1'
