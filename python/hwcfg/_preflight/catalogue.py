"""Every finding's severity and words. docs/cli.md lists them, and a test holds it to that."""

from typing import Literal, NamedTuple

Severity = Literal["error", "warning", "note"]


class Template(NamedTuple):
    """The message and the remedy are formats that wording.py fills from a finding's details."""

    severity: Severity
    message: str
    remedy: str


_RESET = "Reset the GPU (nvidia-smi --gpu-reset, or amd-smi reset) or reboot"
_HUNG = "Try nvidia-smi or amd-smi, read the kernel's log, and reboot or drain the node."
_REPLACE = "Drain the node and have the card replaced."
_RESEAT = "Have the card reseated, and its riser and slot checked."
_CABLE = "Check the cable, the transceiver and the switch port, or leave the node out."
_ALIKE = "Set the nodes up alike, or leave the odd ones out of the job."
_CANNOT_TRAIN = (
    "Mend what that names, and look for Xid errors in the kernel's log. A GPU that is full, hangs "
    "or corrupts copies cannot train."
)
_NO_COLLECTIVE = (
    "Check NCCL_SOCKET_IFNAME (GLOO_SOCKET_IFNAME without GPUs) and the firewall. For NCCL's own "
    "account, set NCCL_DEBUG=INFO and NCCL_DEBUG_FILE=nccl.%h.%p.log."
)
_LICENSE = (
    "Check that nvidia-gridd runs and reaches the licence server; nvidia-smi -q shows the licence."
)
_RESAVE = "Save the file as ASCII with LF line ends, as dos2unix does."
_TOO_FEW = "{usable:count GPU} can be used, of {expected} expected."

# By id, or "id/variant".
CATALOGUE = {
    # Which GPUs there are
    "too-few-gpus": Template(
        "error",
        _TOO_FEW,
        "Ask the scheduler or container for more, and check CUDA_VISIBLE_DEVICES.",
    ),
    "too-few-gpus/broken": Template(
        "error", _TOO_FEW, "Mend the GPU problem, or use another node."
    ),
    "gpu-problem": Template("error", "{message}.", "{remedy:sentence}"),
    "gpu-driver-unresponsive": Template(
        "error",
        "The process that asks about the GPUs {failure}.",
        _HUNG,
    ),
    "gpu-driver-unresponsive/problem": Template("error", "{message}.", "{remedy:sentence}"),
    "gpu-driver-unresponsive/card": Template(
        "error",
        "{gpus}: the driver gave no answer about its health.",
        _HUNG,
    ),
    "gpu-driver-unresponsive/hidden": Template(
        "warning", "The driver gave no answer about a card that this process does not see.", _HUNG
    ),
    "not-checked": Template(
        "error",
        "The process that should check {what} {failure}.",
        "Let hwcfg start Python processes (see ulimit -u), and on a slow file system raise "
        "HWCFG_GPU_TIMEOUT.",
    ),
    "more-ranks-than-gpus": Template(
        "error",
        "{local_ranks} ranks on this node share {count:count GPU}.",
        "Start {count:count rank} a node (torchrun --nproc-per-node, srun --ntasks-per-node).",
    ),
    "more-ranks-than-gpus/shared": Template(
        "error",
        "One GPU on {host} is given to {ranks}.",
        "Give each rank a GPU of its own (srun --gpus-per-task=1), or start fewer ranks.",
    ),
    "kernel-unsupported": Template(
        "warning",
        "{package} is installed, but {card} cannot run it: {reason}.",
        "Uninstall {package}, or let hwcfg.select_kernels() choose.",
    ),
    # Whether CUDA works
    "cuda-failed": Template("error", "{gpus}: {message}.", "{remedy:sentence}"),
    "cuda-failed/no-answer": Template(
        "error",
        "{gpus}: the process that starts CUDA and uses the card {failure}.",
        f"Look for Xid errors in the kernel's log. {_RESET}.",
    ),
    "cuda-failed/unlicensed": Template(
        "error",
        "{gpus}: CUDA calls this virtual GPU busy or unavailable, as it has no licence.",
        _LICENSE,
    ),
    "gpu-not-tried": Template(
        "note",
        "{gpus}: no context was made, as that is done only on NVIDIA's cards.",
        "With a ROCm build of torch, --bench computes on each card.",
    ),
    "gpu-not-tried/spare": Template(
        "note",
        "{gpus}: no context was made, as no rank would use it.",
        "Add --expect-gpus to try every card.",
    ),
    # A card's own faults
    "gpu-health-unknown": Template(
        "warning",
        "{gpus}: its health cannot be read, so a fault would go unseen.",
        "Make nvidia-smi or amd-smi work here; a container needs NVIDIA's 'utility' capability "
        "(NVIDIA_DRIVER_CAPABILITIES=compute,utility).",
    ),
    "gpu-health-partial": Template(
        "note",
        "{gpus}: the driver does not tell its {facts:list}, so those were not checked.",
        "Ask the host's own monitor, which may be allowed more.",
    ),
    "gpu-query-failed": Template(
        "error",
        "{gpus}: the driver answered a query about its {query} with error {code}, so a fault "
        "would go unseen.",
        f"Look for Xid errors in the kernel's log. {_RESET}.",
    ),
    "gpu-unlicensed": Template(
        "error",
        "{gpus}: this virtual GPU has no licence, so its driver will slow it to a crawl and later "
        "refuse CUDA.",
        _LICENSE,
    ),
    "gpu-lost": Template(
        "error",
        "{gpus}: has fallen off the bus.",
        "Look for Xid 79 in the kernel's log, and reboot or drain the node.",
    ),
    "gpu-needs-recovery": Template(
        "error",
        "{gpus}: the driver asks for the recovery action {action}.",
        "End the processes on it and take that action, or drain the node.",
    ),
    "gpu-ecc-uncorrected": Template(
        "error",
        "{gpus}: {count:count uncorrected memory error} since the driver was loaded.",
        f"{_RESET}. If they come back, have the card replaced.",
    ),
    "gpu-ecc-flood": Template(
        "warning",
        "{gpus}: {count:count corrected memory error} since the driver was loaded.",
        f"{_RESET}. If they come back, have the card replaced.",
    ),
    "gpu-remap-failed": Template(
        "error", "{gpus}: a bad memory row could not be remapped.", _REPLACE
    ),
    "gpu-remap-pending": Template(
        "warning", "{gpus}: a bad memory row waits to be remapped.", f"{_RESET} between jobs."
    ),
    "gpu-retirement-failed": Template(
        "error", "{gpus}: a bad memory page could not be retired.", _REPLACE
    ),
    "gpu-retirement-pending": Template(
        "error", "{gpus}: a bad memory page waits to be retired.", f"{_RESET}."
    ),
    "gpu-memory-worn/rows": Template(
        "error", "{gpus}: {count:,} memory rows are remapped for uncorrectable errors.", _REPLACE
    ),
    "gpu-memory-worn/pages": Template(
        "error", "{gpus}: {count:,} memory pages are retired.", _REPLACE
    ),
    "gpu-memory-worn/unrepairable": Template(
        "error", "{gpus}: has memory that it can no longer repair.", _REPLACE
    ),
    "gpu-slowdown/power-brake": Template(
        "error",
        "{gpus}: the power brake holds the clocks down.",
        "Check the node's power supplies and cables, and its BMC's event log.",
    ),
    "gpu-slowdown/thermal": Template(
        "error",
        "{gpus}: the hardware holds the clocks down because of heat.",
        "Check the fans, the airflow and the heat sink, or leave the node out.",
    ),
    "gpu-slowdown": Template(
        "error",
        "{gpus}: the hardware holds the clocks down.",
        "Check the node's cooling and power supplies, or leave it out.",
    ),
    "gpu-overheating": Template(
        "warning",
        "{gpus}: at the temperature where it slows down.",
        "Check the fans, the airflow and the heat sink.",
    ),
    "gpu-fabric-unready/not-started": Template(
        "error",
        "{gpus}: not registered with the NVSwitch fabric.",
        "Start the fabric manager (the nvidia-fabricmanager service) of the driver's version.",
    ),
    "gpu-fabric-unready/in-progress": Template(
        "warning",
        "{gpus}: still registering with the NVSwitch fabric.",
        "Check again in a minute; if it stays so, restart the fabric manager.",
    ),
    "gpu-fabric-unready/failed": Template(
        "error",
        "{gpus}: its registration with the NVSwitch fabric failed.",
        "Read the fabric manager's log, reset the GPUs and restart it.",
    ),
    "gpu-fabric-unhealthy": Template(
        "error",
        "{gpus}: the NVLink fabric reports the fault {fault}.",
        "See Fabric in nvidia-smi -q, and the fabric manager's log. If it lasts, drain the node.",
    ),
    "gpu-links-down": Template(
        "error",
        "{gpus}: {count} NVLink or xGMI links are up, where a like card has {usual}.",
        f"{_RESET}. If the links stay down, drain the node.",
    ),
    "gpu-links-down/all": Template(
        "error",
        "{gpus}: no NVLink is up, on a machine with NVSwitches.",
        "Restart the fabric manager or reboot. If the links stay down, drain the node.",
    ),
    "gpu-links-down/board": Template(
        "warning",
        "{gpus}: no NVLink or xGMI link is up, on a board that has them built in.",
        f"{_RESET}. In a virtual machine, ask whether its host has turned them off.",
    ),
    "gpu-links-down/partial-mesh": Template(
        "note",
        "{gpus}: {count} NVLinks are up, where a like card has {usual}. This was not judged, as "
        "the others may lead to cards that this machine was not given.",
        "Hold nvidia-smi topo -m against the provider's layout.",
    ),
    "gpu-no-peer-path": Template(
        "error",
        "{gpus}: reaches no other GPU over NVLink, on a machine with NVSwitches.",
        "Restart the fabric manager or reboot. If that does not help, drain the node.",
    ),
    "gpu-link-errors": Template(
        "warning",
        "{gpus}: {count:count NVLink error} during this check.",
        "Check again with --bench; if they keep growing, drain the node.",
    ),
    "gpu-pcie-replays": Template(
        "warning", "{gpus}: {count:count PCIe replay} during this check.", _RESEAT
    ),
    "gpu-inforom-corrupt": Template(
        "warning",
        "{gpus}: its infoROM is corrupt, so its record of memory errors cannot be trusted.",
        "Have the vendor flash it again.",
    ),
    "gpu-occupied": Template(
        "error",
        "{gpus}: others already use {used_bytes:size} of its memory.",
        "End the processes that nvidia-smi or amd-smi lists on it, or use another card.",
    ),
    "gpu-occupied/processes": Template(
        "warning",
        "{gpus}: another process already computes on it.",
        "End the processes that nvidia-smi lists on it, or use another card.",
    ),
    "gpu-persistence-off": Template(
        "note",
        "{gpus}: persistence mode is off, so CUDA is slower to start.",
        "Run nvidia-persistenced.",
    ),
    # A card unlike its neighbours
    "gpu-mixed-models": Template(
        "warning",
        "The visible GPUs are not alike: {models:list}. A job over all of them runs at the pace of "
        "the slowest, in the memory of the smallest.",
        "Keep one model in {mask}.",
    ),
    "gpu-narrow-pcie": Template(
        "warning", "{gpus}: its PCIe link is x{value}, where a like card has x{usual}.", _RESEAT
    ),
    "gpu-low-power-limit": Template(
        "warning",
        "{gpus}: its power limit is {value} W, where a like card has {usual} W.",
        "Unless that is meant, raise it (nvidia-smi --power-limit, or amd-smi set --power-cap).",
    ),
    "gpu-mixed-ecc": Template(
        "warning",
        "{gpus}: ECC is off, and on a like card on.",
        "Set them alike (nvidia-smi --ecc-config) and reset the GPU.",
    ),
    "gpu-mixed-vbios": Template(
        "warning",
        "{gpus}: its VBIOS is {value}, where a like card has {usual}.",
        "Have the cards' firmware brought to one version.",
    ),
    # The network
    "rdma-port-down": Template(
        "warning", "Down, while most ports of the same kind are up: {ports:list}.", _CABLE
    ),
    "rdma-ports-unused": Template(
        "note",
        "These RDMA ports are down, and are taken to be unused: {ports:list}.",
        "If the job needs them, check the cables. A check of several nodes compares their ports.",
    ),
    "rdma-port-init": Template(
        "warning",
        "The link is up, but no subnet manager has activated {ports:list}.",
        "Check again in a minute, then check the subnet manager (sminfo).",
    ),
    "rdma-rate-low": Template(
        "warning",
        "Slower than the {usual_gbps:g} Gb/s of other ports of the same kind: {ports:list}.",
        _CABLE,
    ),
    "rdma-rate-low/nodes": Template(
        "warning",
        "{count} {link_layer} ports reach {gbps:g} Gb/s on {nodes:first 2}, where other nodes have "
        "{usual}. The rest are slower.",
        _CABLE,
    ),
    "rdma-ports-missing": Template(
        "error",
        "{count} {link_layer} ports are up at {gbps:g} Gb/s on {nodes:first 2}, where other nodes "
        "have {usual}. NCCL skips the others without a word.",
        _CABLE,
    ),
    "rdma-port-errors": Template(
        "error", "{port}: its {counter} rose by {count:,} during this check.", _CABLE
    ),
    "rdma-cannot-open": Template(
        "error",
        "RDMA ports are up ({ports:first 2}), but this process can open none of them in "
        "/dev/infiniband, so NCCL would use TCP or stop.",
        "Pass the device files in (docker run --device /dev/infiniband, or an RDMA device plugin "
        "on Kubernetes). On a host, load the module ib_uverbs.",
    ),
    "rdma-cannot-open/library": Template(
        "error",
        "RDMA ports are up ({ports:first 2}), but libibverbs.so.1 cannot be "
        "loaded, so NCCL would use "
        "TCP or stop.",
        "Install rdma-core where the job runs (on Debian, libibverbs1 and ibverbs-providers).",
    ),
    "far-adapter": Template(
        "warning",
        "The GPU at {address} on {node} reaches its nearest RDMA adapter by {distance}, where like "
        "nodes have {usual}.",
        "Look for an adapter that is missing or in another slot (hwcfg report shows the topology), "
        "or leave the node out.",
    ),
    "nccl-no-interface": Template(
        "error",
        "NCCL_SOCKET_IFNAME={value!r} leaves none of the interfaces that are up and have an "
        "address ({names:list}).",
        "Name the interface that reaches the other nodes, or unset it.",
    ),
    "nccl-no-adapter": Template(
        "error",
        "NCCL_IB_HCA={value!r} leaves none of this node's usable RDMA ports ({names:list}), so "
        "NCCL would use TCP.",
        "Name adapters that ibstat shows as active, or unset it.",
    ),
    "nccl-conf-misread/crlf": Template(
        "error",
        "{path} has CRLF line ends, and NCCL before 2.30 keeps the carriage return in the value "
        "of {names:list}.",
        _RESAVE,
    ),
    "nccl-conf-misread/bom": Template(
        "error", "{path} starts with a byte-order mark, so NCCL ignores {names:list}.", _RESAVE
    ),
    "nccl-conf-misread/utf-16": Template(
        "error", "{path} is in UTF-16, so NCCL ignores {names:list}.", _RESAVE
    ),
    "infiniband-disabled": Template(
        "warning",
        "{name}={value} makes NCCL use TCP, though InfiniBand is up.",
        "Unset {name}, in the environment or in nccl.conf.",
    ),
    "low-memlock": Template(
        "warning",
        "Only {limit_bytes:size} of memory may be locked, and RDMA locks every buffer.",
        "Lift the limit: ulimit -l unlimited, docker run --ulimit memlock=-1, or "
        "LimitMEMLOCK=infinity for slurmd.",
    ),
    # The job's surroundings
    "few-open-files": Template(
        "warning",
        "Only {limit:,} files may be open, and NCCL, the store and DataLoader workers hold many.",
        "Raise the limit: ulimit -n 65536, or docker run --ulimit nofile=65536.",
    ),
    "cuda-launch-blocking": Template(
        "warning",
        "CUDA_LAUNCH_BLOCKING makes the CPU wait for every kernel.",
        "Unset it, unless you are debugging.",
    ),
    "small-shm": Template(
        "warning",
        "/dev/shm has only {size_bytes:size}; DataLoader workers and NCCL can run out.",
        "Start the container with --shm-size=8g or --ipc=host; on Kubernetes, mount an emptyDir "
        "with medium: Memory there.",
    ),
    "too-many-threads": Template(
        "warning",
        "{name} is {value}, above this rank's {share:count usable CPU}.",
        "Set {name}={share}.",
    ),
    "numa-mismatch": Template(
        "warning",
        "This rank is pinned to CPUs {cpus:ranges}, none of them on NUMA node {node}, where {gpus} "
        "is.",
        "Start the ranks unpinned (srun --cpu-bind=none, mpirun --bind-to none) and call "
        "hwcfg.bind(), or pin this one to that node (numactl --cpunodebind={node}).",
    ),
    # Between nodes
    "rank-silent": Template(
        "error",
        "No answer came from {ranks}.",
        "Read those ranks' logs. Check that their nodes are up and reach rank 0, and that "
        "they have rank 0's options and WORLD_SIZE. To check one rank alone, add --local.",
    ),
    "exchange-failed": Template(
        "error",
        "Rank {rank} cannot reach the other ranks at {address[0]}, port {address[1]}: {failure}.",
        "Check the firewall and torch, or set MASTER_ADDR and MASTER_PORT to a host and port that "
        "all ranks reach. With --local, each rank checks its own share alone.",
    ),
    "ranks-not-compared": Template(
        "error",
        "The ranks of this job cannot meet: {obstacle}.",
        "Mend that, or add --local to check each rank's share alone.",
    ),
    "ranks-not-compared/local": Template(
        "note",
        "With --local, only this rank's share of the job was checked, and not the network.",
        "Leave out --local to compare the ranks.",
    ),
    # The id is "odd-" and a trait's name.
    "odd": Template(
        "error",
        "{label}: {value} on {nodes:first 2}, but {usual} on {usual_nodes:first 1}.",
        _ALIKE,
    ),
    # Measurements
    "straggler": Template(
        "error",
        "{label}: {gbps:rate} GB/s on {node}, where its like reach {usual_gbps:rate}.",
        "Leave the node out, and check its memory modules, PCIe links and cooling.",
    ),
    "gpu-slow": Template(
        "error",
        "{gpus} of {node} multiplies matrices at {tflops:rate} TFLOP/s, where its like reach "
        "{usual_tflops:rate}.",
        "Check its cooling, power limit and clocks (nvidia-smi -q), or leave the node out.",
    ),
    "gpu-wrong-result": Template(
        "error", "{gpus}: a matrix product came out wrong.", f"{_REPLACE[:-1]} or tested."
    ),
    "gpu-not-measured": Template(
        "warning",
        "{gpus}: its copies were not measured, as {failure}.",
        "Install a CUDA Runtime that the driver can run, and check again.",
    ),
    "gpu-bench-failed/copies": Template(
        "error", "{gpus}: its copies failed, as {failure}.", _CANNOT_TRAIN
    ),
    "gpu-bench-failed/matmul": Template(
        "error", "{gpus}: torch's matrix product failed, as {failure}.", _CANNOT_TRAIN
    ),
    "node-busy": Template(
        "warning",
        "Other work or a CPU quota held the probes back, so their figures mean little.",
        "Look for processes left over from another job, and check again.",
    ),
    "slow-link": Template(
        "error",
        "An all-reduce with {nodes:first 1} reaches at most {gbps:rate} GB/s "
        "with any partner, where "
        "other pairs reach {usual_gbps:rate}.",
        "Leave the node out, and check its adapters, cables and switch ports.",
    ),
    "slow-link/group": Template(
        "error",
        "All-reduces among {nodes:first 2} reach at most {gbps:rate} GB/s, where other pairs reach "
        "{usual_gbps:rate}. They share a fault, or all but one of them have their own.",
        "Check the switch between them, then check again with the nodes in another order.",
    ),
    "dead-link": Template(
        "error",
        "An all-reduce with {nodes:first 1} failed with every partner, though "
        "they work with others: "
        "{failure}.",
        "Leave the node out, and check its adapters, cables, switch ports and firewall.",
    ),
    "slow-pair": Template(
        "warning",
        "An all-reduce between {nodes:list} reaches {gbps:rate} GB/s, where other pairs reach "
        "{usual_gbps:rate}. Neither node alone explains it.",
        "Check the switches between them, and for other jobs' traffic.",
    ),
    "collective-failed": Template(
        "error",
        "The {backend} all-reduce over all ranks failed: {failure}.",
        f"{_NO_COLLECTIVE} A large job may need a longer --timeout.",
    ),
    "collective-failed/pair": Template(
        "error", "An all-reduce between {nodes:list} failed: {failure}.", _NO_COLLECTIVE
    ),
    "collectives-not-run": Template(
        "error",
        "No all-reduce ran on {ranks}, as their node lacks a working GPU for each rank.",
        "Mend that, and check again with --bench.",
    ),
    "collectives-not-run/stopped": Template(
        "error",
        "The launcher stopped the check before the all-reduces had ended.",
        "Find the cause in the launcher's log, and check again.",
    ),
    "links-not-compared": Template(
        "note",
        "With two nodes, a slow link cannot be told from a sound one.",
        "Hold the bus bandwidth against the network's rate, or check three nodes or more.",
    ),
    "links-not-compared/domain": Template(
        "note",
        "Links inside a rack's NVLink domain and those between racks are judged apart, and "
        "{nodes:first 2} had no like pair to be held against.",
        "Check again with more nodes of each rack.",
    ),
    "links-not-compared/partners": Template(
        "note",
        "The link of {nodes:first 2} was not judged, as every partner was slow or dead.",
        "Check again without those partners.",
    ),
}
