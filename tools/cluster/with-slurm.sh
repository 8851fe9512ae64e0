#!/bin/bash
# Runs a command against a private two-node SLURM, on loopback in network and mount namespaces of its own.
#
#   sudo tools/cluster/with-slurm.sh COMMAND...
#
# Needs the Debian packages slurmctld, slurmd, slurm-client, munge and iproute2. Jobs in the partition `urgent`
# preempt those in `main`. Servers that jobs use must be started by COMMAND, inside the namespace.
# The nodes' names are no host names, and each node has eight GPUs that are only device files.
set -eu
PATH=$PATH:/usr/sbin:/sbin
[ -n "${IN_SLURM_NS:-}" ] || IN_SLURM_NS=1 exec unshare --net --mount bash "$0" "$@"
# Inside another job, its variables would steer these clients.
unset "${!SLURM_@}" "${!SBATCH_@}"
DIR=$(mktemp -d); chmod 755 "$DIR"; mkdir "$DIR"/{state,n1,n2}
export SLURM_CONF=$DIR/slurm.conf SLURM_TEST_DIR=$DIR
ip link set lo up; ip addr add 127.0.0.2/8 dev lo
printf '127.0.0.1 localhost %s\n127.0.0.11 host1\n127.0.0.12 host2\n' "$(hostname)" >"$DIR/hosts"
mount --bind "$DIR/hosts" /etc/hosts
cat >"$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$DIR/munge.sock,cred_expire=5
StateSaveLocation=$DIR/state
SlurmctldPidFile=$DIR/slurmctld.pid
SlurmdSpoolDir=$DIR/%n
SlurmdPidFile=$DIR/%n.pid
ProctrackType=proctrack/pgid
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerNode=100
GresTypes=gpu
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ReturnToService=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=n1 NodeHostname=host1 NodeAddr=127.0.0.11 Port=17001 CPUs=16 RealMemory=4000 Gres=gpu:8
NodeName=n2 NodeHostname=host2 NodeAddr=127.0.0.12 Port=17002 CPUs=16 RealMemory=4000 Gres=gpu:8
PartitionName=main Nodes=n[1-2] Default=YES GraceTime=60
PartitionName=urgent Nodes=n[1-2] PriorityTier=10
CONF
for n in {0..7}; do ln -s /dev/null "$DIR/gpu$n"; done
echo "Name=gpu File=$DIR/gpu[0-7]" >"$DIR/gres.conf"
pids=()
stop() {
  set +e; scancel --me
  for _ in $(seq 80); do [ -z "$(squeue -h 2>/dev/null)" ] && break; sleep 0.5; done
  kill "${pids[@]}"; wait; rm -rf "$DIR"
}
trap stop EXIT
mungekey -c -k "$DIR/munge.key"
munged -F -S "$DIR/munge.sock" --key-file="$DIR/munge.key" --pid-file="$DIR/munged.pid" \
  --seed-file="$DIR/munge.seed" --origin=127.0.0.1 >"$DIR/munged.log" 2>&1 & pids+=($!)
for _ in $(seq 150); do [ -S "$DIR/munge.sock" ] && break; sleep 0.1; done
slurmctld -D >"$DIR/slurmctld.log" 2>&1 & pids+=($!)
for n in n1 n2; do
  unshare --uts sh -c "hostname host${n#n}; exec slurmd -D -N $n" >"$DIR/$n.log" 2>&1 & pids+=($!)
done
ready() { [ "$(sinfo -h -p main -o '%D %t' 2>/dev/null)" = "2 idle" ]; }
for _ in $(seq 150); do ready && break; sleep 0.2; done
ready || { tail -n 20 "$DIR"/*.log; exit 1; }
"$@"
