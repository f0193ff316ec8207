# The kernel's own target: first for our client, and then replaced by ours under a filesystem.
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
connect $nqn --dhchap-secret "${secrets[1]}" --dhchap-ctrl-secret "${secrets[2]}"
device=$(eventually disk $nqn 7)
mkfs.ext4 -q "$device"
mount "$device" /run/mnt
job before 8m
identity_of() { nvme ns-descs "$device" | grep -E '^(uuid|nguid)' | sort; nvme id-ctrl "$device" | grep -E '^(sn|mn|subnqn) '; }
before=$(identity_of)
(until [[ -e stop ]]; do job during 4m --bsrange=4k-64k; done) &
busy=$!

step "import it, stop nvmet and start ours"
downstack-target --import-nvmet >target.toml
downstack-target --config target.toml --check
rm $nvmet/ports/2/subsystems/*
echo 0 >$nvmet/subsystems/$nqn/namespaces/7/enable
downstack-target --config target.toml &
target=$!
eventually kernel_says 'Successfully reconnected'
sleep 2
touch stop
wait $busy

step "the host sees the same disk"
[[ $(identity_of) == "$before" ]]
says '^fr +: 0\.' nvme id-ctrl "$device"
job before 8m --verify_only
umount /run/mnt
e2fsck -fn "$device"
nvme disconnect-all
kill $target
wait $target
refused grep -E 'identifiers changed|Buffer I/O|-fs error|WARNING|BUG' <(dmesg)

step "a mounted device is refused"
mount /dev/vdb /run/mnt
says 'it is mounted' sh -c '! downstack-target --file /dev/vdb 2>&1'
