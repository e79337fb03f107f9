# shellcheck shell=bash
# The sections of hack/e2e-numa about quiet CPUs. They use its helpers, and its shared pod `web`.
# shellcheck disable=SC2016 # the guest expands what is in single quotes

install_noise() {
  on_node sh -c 'cat >/usr/local/bin/noise && chmod +x /usr/local/bin/noise' <<'SCRIPT'
#!/bin/bash
# What the kernel and irqbalance say of CPUs 2-3, which are the mask c.
movable=$(find /proc/irq -name smp_affinity -perm -u+w)
[[ -n $movable ]] || exit 1
on_pinned() { for file in $movable; do read -r mask <"$file" && ((0x$mask & 0xc)) && echo "$file"; done; }
case $1 in
  settings)
    cd /sys/devices
    echo "$(on_pinned | wc -l | sed 's/^[1-9].*/some/')" $(cat /proc/irq/default_smp_affinity virtual/workqueue/cpumask \
      system/cpu/cpu[234]/power/pm_qos_resume_latency_us) ;;
  affinities) grep . $movable | sort ;;
  # Only irqbalance gives an interrupt one of the two CPUs or their core, and no other CPU.
  balanced) grep -lx '0[48c]' $movable | wc -l ;;
  # For three of irqbalance's passes.
  watch) while ((SECONDS < 30)); do on_pinned; sleep 1; done | sort -u ;;
  ban)
    perl -MIO::Socket::UNIX -e '$s = IO::Socket::UNIX->new($ARGV[0]) or die; print $s "setup"; print <$s>' \
      /run/irqbalance/irqbalance*.sock | sed 's/.*BANNED 0*//' ;;
  pause) for pid in $(pgrep -f '^/bin/sleep 2147483647'); do grep '^Cpus_allowed:' "/proc/$pid/status"; done |
    while read -r _ mask; do ((0x$mask & 0xc)) && echo on || echo off; done | sort -u ;;
esac
SCRIPT
}

noise() { on_node noise "$1"; }
journals() { lines_with '^(interrupts|irqbalance|workqueues|wake-latency)\.json$' on_node ls /var/lib/corepin | xargs; }
noise_kinds() { corepin verify -o json | jq -r '[.ok, .quiet.unknown[], .quiet.containers[].noise[].kind] | join(" ")'; }
kill_corepin() { on_node sh -c "kill -9 \$(pgrep -xo corepin)"; }
# random_device bind|unbind: its driver asks for interrupts, or frees them.
random_device() { on_node sh -c "echo $random_device_address >/sys/bus/pci/drivers/virtio-pci/$1"; }
random_device_affinity() { on_node sh -c "for irq in \$(ls /sys/bus/pci/devices/$random_device_address/msi_irqs); do cat /proc/irq/\$irq/smp_affinity_list; done | sort -u"; }

# Each line of `noise settings`: whether a movable interrupt may use CPUs 2-3, the masks for new interrupts and for
# workqueues, and the wake latency of CPUs 2, 3 and 4.
as_found='some ff ff 0 0 0'
steered='0 f3 f3 20 20 0'

quiet() {
  install_noise
  at_once "the host starts as the kernel made it" "$as_found" noise settings
  quiet_through_a_crash
  quiet_beside_irqbalance
}

quiet_through_a_crash() {
  local before
  random_device_address=$(on_node sh -c 'dirname "$(readlink -f /sys/bus/virtio/drivers/virtio_rng/virtio[0-9]*)"' | sed 's|.*/||')
  configure 'version: 1'
  guaranteed db 2
  expect "with the defaults, pause containers leave the exclusive CPUs" off noise pause
  at_once "and none of the kernel's work does" "$as_found" noise settings
  at_once "verify says so" "true interrupts *newInterrupts workqueues kernelThreads perCpuThreads timerTick" noise_kinds
  delete db

  before=$(noise affinities)
  random_device unbind
  configure '{interrupts: steer, workqueues: steer, trustedNamespaces: [default]}'
  guaranteed db 2 '' 'wake-latency.corepin.nri: "20"'
  expect "interrupts and workqueues leave CPUs 2-3, which wake within 20 us" "$steered" noise settings
  at_once "all of which is journalled" "interrupts.json wake-latency.json workqueues.json" journals
  at_once "verify names only what steering cannot move" "" lines_with ' (interrupts|newInterrupts|workqueues)' noise_kinds
  corepin verify

  on_node systemctl stop kubelet
  kill_corepin
  random_device bind
  at_once "an interrupt that appears while corepin is dead stays off too" "0-1,4-7" random_device_affinity
  delete db --wait=false
  on_node systemctl start kubelet
  expect "the pod is gone and corepin is back, and so is the host" "$as_found" noise settings
  expect "with every interrupt, the new one too" "$before" noise affinities
  expect "and no journal is left" "" journals
}

quiet_beside_irqbalance() {
  # With only CPUs 0, 2 and 3 to choose from, it is sure to use the ones that will be pinned.
  on_node sh -c 'echo IRQBALANCE_BANNED_CPULIST=1,4-7 >>/etc/default/irqbalance && systemctl start irqbalance'
  configure '{interrupts: steer, workqueues: steer, trustedNamespaces: [default]}'
  expect "$(on_node irqbalance --version) puts interrupts on CPUs 2-3" "[1-9]*" noise balanced
  guaranteed db 2 '' 'wake-latency.corepin.nri: "20"'
  expect "it is banned from them, and keeps its own ban" fe noise ban
  expect "interrupts have left" "$steered" noise settings
  at_once "and none comes back" "" noise watch
  on_node systemctl restart irqbalance
  at_once "nor after a restart of irqbalance" "" noise watch
  expect "which has been banned again" fe noise ban
  at_once "corepin has no trouble, and no capability" "0 0" status '"\(.troubles | length) \(.capabilities | length)"'
  at_once "doctor agrees" "*ok*interrupts*irqbalance*" corepin doctor

  kill_corepin
  expect "corepin is back after a kill" active status .state
  corepin unpin-all >/dev/null
  expect "unpin-all leaves no journal" "" journals
  expect "irqbalance has only its own ban" f2 noise ban
  expect "and the host is as it was" "$as_found" noise settings

  delete db
  on_node sh -c 'systemctl stop irqbalance; for file in /proc/irq/*/smp_affinity; do echo ff >$file; done 2>/dev/null; true'
  configure 'version: 1'
  # A new pod pins again, and has no restarts to its name.
  quietly kubectl --namespace kube-system delete pods --selector app.kubernetes.io/name=corepin
  expect "a new corepin is active" active status .state
}
