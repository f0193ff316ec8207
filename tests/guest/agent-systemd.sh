# `downstack run` in a transient scope, and a service that is restarted under the agent.
. "${BASH_SOURCE%/*}/lib.sh"

mkfs.ext4 -q /dev/vda
mount /dev/vda mnt
dd if=/dev/zero of=mnt/data bs=1M count=46 oflag=direct status=none
workload </dev/null
# frugal FILE: the five passes of its last line read under 150 MiB of 230. They wait for the agent.
frugal() { (($(tail -n 1 "$1" | grep -o '"bytes":[0-9]*' | cut -d: -f2) < 150 << 20)); }

step "a run"
echo 'scan mnt/data 5' | downstack run --policy mru --memory 32MiB -- \
    sh -c 'cat /proc/self/cgroup >where; sleep 600 >/dev/null & echo $! >leftover
        { echo pace /proc/$PPID; cat; } | workload' >out
says '/downstack-run-[0-9]+\.scope$' cat where
frugal out
refused test -e "/sys/fs/cgroup$(cut -d: -f3 where)"
kill "$(<leftover)"
eventually bash -c '! systemctl list-units --all | grep downstack-run'

step "a unit"
printf '[[cgroup]]\nunit = "db@*"\npolicy = "mru"\n' >agent.toml
downstack-agent --config agent.toml &
agent=$!
mkfifo steps
exec 7<>steps
printf '[Service]\nMemoryMax=32M\nStandardInput=file:/run/steps\nStandardOutput=truncate:/run/out\nExecStart=%s\n' \
    "$(command -v workload)" >/etc/systemd/system/db@.service
printf '[Unit]\nDefaultDependencies=no\n' >>/etc/systemd/system/db@.service
for start in first second; do
    dd if=mnt/data iflag=nocache count=0 status=none
    systemctl restart db@main
    eventually bash -c 'downstack status db@main | grep -q "db@main.service: mru, idle"'
    printf 'pace /proc/%s\nscan /run/mnt/data 5\n' "$agent" >&7
    eventually grep -q '"reads":[1-9]' out
    frugal out
    step "it gained after its $start start"
done
downstack status
