# Discovery, digests, secrets and what nvme-cli shows.
source "${BASH_SOURCE%/*}/lib.sh"
target=(-t tcp -a "$HOST_ADDR" -s 4420 "${identity[@]}")

for digests in "" --hdr-digest --data-digest "--hdr-digest --data-digest"; do
    step "discovery and I/O with digests: ${digests:-none}"
    # shellcheck disable=SC2086
    says 'Number of Records 6' nvme discover "${target[@]}" $digests
    # shellcheck disable=SC2086
    connect nqn.test:open0 $digests
    device=$(eventually disk nqn.test:open0 1)
    for size in 512 16384 16896 1048576; do
        head -c $size /dev/urandom >data
        dd if=data of="$device" bs=$size oflag=direct status=none
        dd if="$device" bs=$size count=1 iflag=direct status=none | cmp - data
    done
    nvme disconnect -n nqn.test:open0
done

step "connect-all"
nvme connect-all "${target[@]}" || true # The subsystem that needs a secret refuses.
for index in 0 1 2 3 4; do eventually disk nqn.test:open$index 1; done

step "what nvme-cli shows"
device=$(disk nqn.test:open0 1)
controller=/dev/$(basename "$(dirname "$(grep -l open0 /sys/class/nvme/*/subsysnqn)")")
eventually says 'Downstack' nvme list
says '^mdts +: 8' nvme id-ctrl "$controller"
says '^uuid' nvme ns-descs "$device"
says 'host_write_commands.*: [1-9]' nvme smart-log "$controller"
says 'IOCS8 .*Write Zeroes' nvme effects-log "$controller" --csi 0
says 'num_err_log_entries.*: 0' nvme smart-log "$controller"
says 'frs1' nvme fw-log "$controller"
says 'Current value:0x00000001' nvme get-feature "$controller" -f 6
refused nvme read "$device" -s 999999999 -c 0 -z 512 -d /dev/null
says 'LBA Out of Range' nvme error-log "$controller" -e 1
says 'Invalid Command Opcode' sh -c "! nvme io-passthru $device --opcode 0x83 --namespace-id 1 2>&1"

step "Write Zeroes, and a reset"
nvme write-zeroes "$device" -s 1 -c 0
dd if="$device" bs=512 skip=1 count=1 iflag=direct status=none | cmp -n 512 - /dev/zero
nvme reset "$controller"
dd if="$device" bs=512 count=1 iflag=direct status=none | cmp -n 512 - data
nvme disconnect-all
no_kernel_complaints

step "secrets"
refused connect nqn.test:unlisted
refused connect nqn.test:secret
refused connect nqn.test:secret --dhchap-secret "${secrets[0]}"
refused connect nqn.test:secret --dhchap-secret "${secrets[1]}" --dhchap-ctrl-secret "${secrets[0]}"
connect nqn.test:secret --dhchap-secret "${secrets[1]}"
nvme disconnect -n nqn.test:secret
connect nqn.test:secret --dhchap-secret "${secrets[1]}" --dhchap-ctrl-secret "${secrets[2]}"
says 'controller authenticated' dmesg
eventually disk nqn.test:secret 1

step "revoking the host removes its disk"
ask revoke
eventually refused disk nqn.test:secret 1 >/dev/null
