#!/usr/bin/env bash
# Runs `sparse-compile run --slurm` on a one-node Slurm of its own, on loopback. One job is killed and requeued, and
# the cases must come out as those of a local run. Needs root, sparse-compile[slurm] on PATH, and Debian's packages:
#   apt-get install slurmctld slurmd slurm-client munge
set -euo pipefail
work=$(mktemp -d)
chmod 755 "$work"
cd "$work"
mkdir state spool project
export SLURM_CONF=$work/slurm.conf OMP_NUM_THREADS=1
node=$(hostname -s)

cat > slurm.conf <<END
ClusterName=check
SlurmctldHost=$node(127.0.0.1)
SlurmctldPort=16817
SlurmdPort=16818
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket=$work/munge.socket,cred_expire=10
StateSaveLocation=$work/state
SlurmdSpoolDir=$work/spool
SlurmctldPidFile=$work/slurmctld.pid
SlurmdPidFile=$work/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
KillWait=3
NodeName=$node NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=ALL Default=YES
END
# NoInAddrAny binds the address of the host's name.
if ! getent ahostsv4 "$(hostname)" | head -n 1 | grep -q '^127\.'; then
    echo "$(hostname) must resolve to a loopback address" >&2
    exit 2
fi

mungekey --create --keyfile munge.key
munged --foreground --force --key-file munge.key --socket munge.socket --pid-file munge.pid --seed-file munge.seed \
    > munged.log 2>&1 &
trap 'scancel --me 2> /dev/null; sleep 1; kill $(jobs -p) 2> /dev/null; echo "Logs: $work"' EXIT
until [ -S munge.socket ]; do sleep 0.2; done
slurmctld -D > slurmctld.log 2>&1 &
slurmd -D > slurmd.log 2>&1 &
timeout 60 bash -c 'until sinfo --noheader --format=%t 2> /dev/null | grep -qx idle; do sleep 1; done'

cd project
sparse-compile init > /dev/null
cat > benchmarks/mlp.py <<END
import time
import torch
from sparse_compile.harness import Suite, Workload

class Toy(Suite):
    shapes, variants = list(range(1, 9)), ["a", "b"]

    def build(self, shape, variant, device):
        time.sleep(1)
        return Workload(torch.sin, torch.randn(shape))
END
git init --quiet
git add --all
git -c user.name=check -c user.email= commit --quiet --message Start
run=(sparse-compile run --device cpu --mode eager --format csv)

"${run[@]}" --slurm 2 > ../slurm.csv &
client=$!
timeout 120 bash -c 'until grep -qs finished .asv/results/records/*/*-1.jsonl; do sleep 0.2; done'
victim=$(squeue --noheader --format=%i | grep '_0$')
echo "Killing and requeueing $victim, which has $(cat .asv/results/records/*/*-1.jsonl | wc -l) of its 8 records"
scontrol requeue "$victim"
wait $client
grep -h Resuming .asv/commits/slurm/*/*.err

"${run[@]}" > ../local.csv 2> /dev/null
cases() { cut -d, -f1-6 "$1" | sort; }
diff <(cases ../slurm.csv) <(cases ../local.csv)
echo "The same $(grep -c ,ok, ../slurm.csv) cases are ok through Slurm and locally."
