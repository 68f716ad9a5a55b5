"""The severity, message and remedy of every finding. A test checks that docs/cli.md lists them."""

from typing import Literal, NamedTuple

Severity = Literal["error", "warning", "note"]


class Template(NamedTuple):
    """The message and the remedy are format strings, which wording.py fills in.

    Their fields are the finding's details, and `gpus` and `ranks`.
    """

    severity: Severity
    message: str
    remedy: str


_RESET = "Reset the GPU (nvidia-smi --gpu-reset, or amd-smi reset) or reboot"
_READ_LOG_AND_RESET = f"Look for Xid errors in the kernel log (dmesg). {_RESET}."
_RESET_OR_REPLACE = f"{_RESET}. If the errors come back, have the GPU replaced."
_DRIVER_HUNG = (
    "See whether nvidia-smi or amd-smi responds, and read the kernel log (dmesg). Then reboot or "
    "drain the node."
)
_REPLACE = "Drain the node and have the GPU replaced."
_RESEAT = "Have the GPU reseated, and its riser and PCIe slot checked."
_CHECK_CABLE = "Check the cable, the transceiver and the switch port, or exclude the node."
_FIX_BENCH_FAILURE = (
    "Fix the cause named above, and look for Xid errors in the kernel log (dmesg). Do not train "
    "on a GPU that is full, hangs or corrupts data."
)
_DEBUG_COLLECTIVES = (
    "Check NCCL_SOCKET_IFNAME (or GLOO_SOCKET_IFNAME without GPUs) and the firewall. To get "
    "NCCL's log, set NCCL_DEBUG=INFO and NCCL_DEBUG_FILE=nccl.%h.%p.log."
)
_FIX_LICENCE = (
    "Check that nvidia-gridd is running and can reach the licence server. nvidia-smi -q shows "
    "the licence status."
)
_RESAVE = "Save the file as ASCII with LF line endings, for example with dos2unix."
_TOO_FEW_GPUS = "{usable:count GPU} can be used, but --expect-gpus is {expected}."

# Each key is a finding's id, or "id/variant".
CATALOGUE = {
    # Which GPUs are available
    "too-few-gpus": Template(
        "error",
        _TOO_FEW_GPUS,
        "Request more GPUs from the scheduler or the container runtime, and check "
        "CUDA_VISIBLE_DEVICES.",
    ),
    "too-few-gpus/broken": Template(
        "error", _TOO_FEW_GPUS, "Fix the GPU problem that is also reported, or use another node."
    ),
    "gpu-problem": Template("error", "{message}.", "{remedy:sentence}"),
    "gpu-driver-unresponsive": Template(
        "error", "The process that queries the GPU driver {failure}.", _DRIVER_HUNG
    ),
    "gpu-driver-unresponsive/problem": Template("error", "{message}.", "{remedy:sentence}"),
    "gpu-driver-unresponsive/card": Template(
        "error", "{gpus}: the driver gave no answer to a health query.", _DRIVER_HUNG
    ),
    "gpu-driver-unresponsive/hidden": Template(
        "warning",
        "The driver gave no answer about a GPU that is hidden from this process.",
        _DRIVER_HUNG,
    ),
    "not-checked": Template(
        "error",
        "The process that should check {what} {failure}.",
        "Allow hwcfg to start Python processes (see ulimit -u). On a slow file system, raise "
        "HWCFG_GPU_TIMEOUT.",
    ),
    "more-ranks-than-gpus": Template(
        "error",
        "{local_ranks} ranks on this node share {count:count GPU}.",
        "Start {count:count rank} per node (torchrun --nproc-per-node, srun --ntasks-per-node).",
    ),
    "more-ranks-than-gpus/shared": Template(
        "error",
        "The same GPU on {host} is assigned to {ranks}.",
        "Give each rank its own GPU (srun --gpus-per-task=1), or start fewer ranks.",
    ),
    "kernel-unsupported": Template(
        "warning",
        "{package} is installed, but {card} cannot run it: {reason}.",
        "Uninstall {package}, or let hwcfg.select_kernels() choose the kernels.",
    ),
    # Whether CUDA works
    "cuda-failed": Template("error", "{gpus}: {message}.", "{remedy:sentence}"),
    "cuda-failed/no-answer": Template(
        "error", "{gpus}: the process that tests CUDA {failure}.", _READ_LOG_AND_RESET
    ),
    "cuda-failed/unlicensed": Template(
        "error",
        "{gpus}: CUDA reports this virtual GPU as busy or unavailable, because it has no licence.",
        _FIX_LICENCE,
    ),
    "gpu-not-tried": Template(
        "note",
        "{gpus}: not tested by creating a context, because that test needs an NVIDIA GPU.",
        "With a ROCm build of torch, add --bench to run a matmul on each GPU.",
    ),
    "gpu-not-tried/spare": Template(
        "note",
        "{gpus}: CUDA was not tested, because the job has no rank for it.",
        "Add --expect-gpus to test every GPU.",
    ),
    # A GPU's own faults
    "gpu-health-unknown": Template(
        "warning",
        "{gpus}: the health data cannot be read, so a fault would go unnoticed.",
        "Make sure that nvidia-smi or amd-smi works here. A container needs NVIDIA's 'utility' "
        "capability (NVIDIA_DRIVER_CAPABILITIES=compute,utility).",
    ),
    "gpu-health-partial": Template(
        "note",
        "{gpus}: the driver does not report {facts:list}, so that was not checked.",
        "Use the host's own monitoring, which may have more permissions.",
    ),
    "gpu-query-failed": Template(
        "error",
        "{gpus}: the driver answered a query about {query} with error {code}, so a fault could "
        "go unnoticed.",
        _READ_LOG_AND_RESET,
    ),
    "gpu-unlicensed": Template(
        "error",
        "{gpus}: this virtual GPU has no licence, so the driver will throttle it severely and "
        "later refuse to run CUDA.",
        _FIX_LICENCE,
    ),
    "gpu-lost": Template(
        "error",
        "{gpus}: the GPU has fallen off the bus.",
        "Look for Xid 79 in the kernel log (dmesg), and reboot or drain the node.",
    ),
    "gpu-needs-recovery": Template(
        "error",
        "{gpus}: the driver requests the recovery action {action}.",
        "Stop the processes on the GPU and take that action, or drain the node.",
    ),
    "gpu-ecc-uncorrected": Template(
        "error",
        "{gpus}: {count:count uncorrected ECC memory error} occurred since the driver was loaded.",
        _RESET_OR_REPLACE,
    ),
    "gpu-ecc-flood": Template(
        "warning",
        "{gpus}: {count:count corrected ECC memory error} occurred since the driver was loaded.",
        _RESET_OR_REPLACE,
    ),
    "gpu-remap-failed": Template(
        "error", "{gpus}: a bad memory row could not be remapped.", _REPLACE
    ),
    "gpu-remap-pending": Template(
        "warning", "{gpus}: a bad memory row is waiting to be remapped.", f"{_RESET} between jobs."
    ),
    "gpu-retirement-failed": Template(
        "error", "{gpus}: a bad memory page could not be retired.", _REPLACE
    ),
    "gpu-retirement-pending": Template(
        "error", "{gpus}: a bad memory page is waiting to be retired.", f"{_RESET}."
    ),
    "gpu-memory-worn/rows": Template(
        "error",
        "{gpus}: {count:,} memory rows have been remapped after uncorrectable errors.",
        _REPLACE,
    ),
    "gpu-memory-worn/pages": Template(
        "error", "{gpus}: {count:,} memory pages have been retired.", _REPLACE
    ),
    "gpu-memory-worn/unrepairable": Template(
        "error", "{gpus}: the GPU has bad memory that it cannot repair.", _REPLACE
    ),
    "gpu-slowdown/power-brake": Template(
        "error",
        "{gpus}: the power brake is throttling the clocks.",
        "Check the node's power supplies and power cables, and its BMC's event log.",
    ),
    "gpu-slowdown/thermal": Template(
        "error",
        "{gpus}: the hardware is throttling the clocks because of overheating.",
        "Check the fans, the airflow and the heat sink, or exclude the node.",
    ),
    "gpu-slowdown": Template(
        "error",
        "{gpus}: the hardware is throttling the clocks.",
        "Check the node's cooling and power supplies, or exclude the node.",
    ),
    "gpu-overheating": Template(
        "warning",
        "{gpus}: the driver is lowering the clocks because of high temperature.",
        "Check the fans, the airflow and the heat sink.",
    ),
    "gpu-fabric-unready/not-started": Template(
        "error",
        "{gpus}: registration with the NVSwitch fabric has not started.",
        "Start the fabric manager (the nvidia-fabricmanager service). Its version must match the "
        "driver's.",
    ),
    "gpu-fabric-unready/in-progress": Template(
        "warning",
        "{gpus}: registration with the NVSwitch fabric is still in progress.",
        "Run the check again in a minute. If nothing has changed, restart the fabric manager.",
    ),
    "gpu-fabric-unready/failed": Template(
        "error",
        "{gpus}: registration with the NVSwitch fabric failed.",
        "Read the fabric manager's log. Then reset the GPUs and restart the fabric manager.",
    ),
    "gpu-fabric-unhealthy": Template(
        "error",
        "{gpus}: the NVLink fabric reports the fault {fault}.",
        "Read the Fabric section of nvidia-smi -q, and the fabric manager's log. If the fault "
        "persists, drain the node.",
    ),
    "gpu-links-down": Template(
        "error",
        "{gpus}: {count} NVLink or xGMI links are up, but another GPU of the same model has "
        "{usual}.",
        f"{_RESET}. If the links stay down, drain the node.",
    ),
    "gpu-links-down/all": Template(
        "error",
        "{gpus}: no NVLink is up, although the machine has NVSwitches.",
        "Restart the fabric manager or reboot. If the links stay down, drain the node.",
    ),
    "gpu-links-down/board": Template(
        "warning",
        "{gpus}: no NVLink or xGMI link is up, although the links are built into the board.",
        f"{_RESET}. In a virtual machine, ask the provider whether the host disables the links.",
    ),
    "gpu-links-down/partial-mesh": Template(
        "note",
        "{gpus}: {count} NVLinks are up, but another GPU of the same model has {usual}. This may "
        "be normal, because the other links may lead to GPUs outside this virtual machine.",
        "Compare nvidia-smi topo -m with the provider's documented topology.",
    ),
    "gpu-no-peer-path": Template(
        "error",
        "{gpus}: no other GPU is reachable over NVLink, although the machine has NVSwitches.",
        "Restart the fabric manager or reboot. If that does not help, drain the node.",
    ),
    "gpu-link-errors": Template(
        "warning",
        "{gpus}: {count:count NVLink error} occurred during this check.",
        "Run the check again with --bench. If more errors occur, drain the node.",
    ),
    "gpu-pcie-replays": Template(
        "warning", "{gpus}: {count:count PCIe replay} occurred during this check.", _RESEAT
    ),
    "gpu-inforom-corrupt": Template(
        "warning",
        "{gpus}: the infoROM is corrupt, so its record of memory errors is unreliable.",
        "Have the vendor reflash the infoROM.",
    ),
    "gpu-occupied": Template(
        "error",
        "{gpus}: other processes are already using {used_bytes:size} of GPU memory.",
        "Stop the processes that nvidia-smi or amd-smi lists for it, or use another GPU.",
    ),
    "gpu-occupied/processes": Template(
        "warning",
        "{gpus}: another compute process is already running.",
        "Stop the processes that nvidia-smi lists for it, or use another GPU.",
    ),
    "gpu-persistence-off": Template(
        "note",
        "{gpus}: persistence mode is off, so CUDA is slower to start.",
        "Run nvidia-persistenced.",
    ),
    # A GPU that differs from the others on its node
    "gpu-mixed-models": Template(
        "warning",
        "The visible GPUs are of different models: {models:list}. A job that uses all of them is "
        "limited by the slowest GPU and by the smallest memory.",
        "Select GPUs of a single model with {mask}.",
    ),
    "gpu-narrow-pcie": Template(
        "warning",
        "{gpus}: the PCIe link is x{value}, but another GPU of the same model has x{usual}.",
        _RESEAT,
    ),
    "gpu-low-power-limit": Template(
        "warning",
        "{gpus}: the power limit is {value} W, but another GPU of the same model has {usual} W.",
        "Unless that is intended, raise the limit (nvidia-smi --power-limit, or amd-smi set "
        "--power-cap).",
    ),
    "gpu-mixed-ecc": Template(
        "warning",
        "{gpus}: ECC is off, but it is on for another GPU of the same model.",
        "Give all GPUs the same setting (nvidia-smi --ecc-config), and reset those that changed.",
    ),
    "gpu-mixed-vbios": Template(
        "warning",
        "{gpus}: the VBIOS version is {value}, but other GPUs of the same model have {usual}.",
        "Have all GPUs updated to the same firmware version.",
    ),
    # The network
    "rdma-port-down": Template(
        "warning",
        "These RDMA ports are down, although most ports of the same type are up: {ports:list}.",
        _CHECK_CABLE,
    ),
    "rdma-ports-unused": Template(
        "note",
        "These RDMA ports are down, and are assumed to be unused: {ports:list}.",
        "If the job needs them, check the cables. Run the check on several nodes to compare "
        "their ports.",
    ),
    "rdma-port-init": Template(
        "warning",
        "These RDMA ports have a link, but no subnet manager has activated them: {ports:list}.",
        "Run the check again in a minute. If nothing has changed, check the subnet manager "
        "(sminfo).",
    ),
    "rdma-rate-low": Template(
        "warning",
        "These RDMA ports are slower than the {usual_gbps:g} Gb/s of other ports of the same "
        "type: {ports:list}.",
        _CHECK_CABLE,
    ),
    "rdma-rate-low/nodes": Template(
        "warning",
        "Only {count} {link_layer} ports reach {gbps:g} Gb/s on {nodes:first 2}, but other nodes "
        "have {usual}. The remaining ports run at a lower rate.",
        _CHECK_CABLE,
    ),
    "rdma-ports-missing": Template(
        "error",
        "Only {count} {link_layer} ports are up at {gbps:g} Gb/s on {nodes:first 2}, but other "
        "nodes have {usual}. NCCL silently skips ports that are down.",
        _CHECK_CABLE,
    ),
    "rdma-port-errors": Template(
        "error",
        "RDMA port {port}: the {counter} counter rose by {count:,} during this check.",
        _CHECK_CABLE,
    ),
    "rdma-cannot-open": Template(
        "error",
        "RDMA ports are up ({ports:first 2}), but this process cannot open any of their device "
        "files in /dev/infiniband, so NCCL would fall back to TCP or fail.",
        "Pass the device files into the container (docker run --device /dev/infiniband, or an "
        "RDMA device plugin on Kubernetes). Outside a container, load the kernel module "
        "ib_uverbs.",
    ),
    "rdma-cannot-open/library": Template(
        "error",
        "RDMA ports are up ({ports:first 2}), but libibverbs.so.1 cannot be loaded, so NCCL "
        "would fall back to TCP or fail.",
        "Install rdma-core where the job runs (on Debian, libibverbs1 and ibverbs-providers).",
    ),
    "far-adapter": Template(
        "warning",
        "The GPU at {address} on {node} is connected to its nearest RDMA adapter by {distance}, "
        "but by {usual} on other nodes of the same type (these are the labels of nvidia-smi topo "
        "-m).",
        "Look for an adapter that is missing or in another slot (hwcfg report shows the "
        "topology), or exclude the node.",
    ),
    "nccl-no-interface": Template(
        "error",
        "NCCL_SOCKET_IFNAME={value!r} selects none of the network interfaces that are up and "
        "have an address ({names:list}).",
        "Set it to the interface that reaches the other nodes, or unset it.",
    ),
    "nccl-no-adapter": Template(
        "error",
        "NCCL_IB_HCA={value!r} selects none of this node's usable RDMA ports ({names:list}), so "
        "NCCL would fall back to TCP.",
        "Set it to adapters that ibstat shows as active, or unset it.",
    ),
    "nccl-conf-misread/crlf": Template(
        "error",
        "{path} has CRLF line endings, and NCCL before 2.30 keeps the carriage return in the "
        "value of {names:list}.",
        _RESAVE,
    ),
    "nccl-conf-misread/bom": Template(
        "error", "{path} starts with a byte-order mark, so NCCL ignores {names:list}.", _RESAVE
    ),
    "nccl-conf-misread/utf-16": Template(
        "error", "{path} is encoded as UTF-16, so NCCL ignores {names:list}.", _RESAVE
    ),
    "infiniband-disabled": Template(
        "warning",
        "{name}={value} makes NCCL use TCP, although InfiniBand is up.",
        "Remove {name} from the environment or from nccl.conf.",
    ),
    "low-memlock": Template(
        "warning",
        "This process may lock only {limit_bytes:size} of memory, but RDMA locks every buffer "
        "that it uses.",
        "Remove the limit: ulimit -l unlimited, docker run --ulimit memlock=-1, or "
        "LimitMEMLOCK=infinity for slurmd.",
    ),
    # Limits and environment variables
    "few-open-files": Template(
        "warning",
        "This process may open only {limit:,} files, but NCCL, torch's store and DataLoader "
        "workers keep many open.",
        "Raise the limit: ulimit -n 65536, or docker run --ulimit nofile=65536.",
    ),
    "cuda-launch-blocking": Template(
        "warning",
        "CUDA_LAUNCH_BLOCKING makes the CPU wait for every kernel, which slows training.",
        "Unset it, unless you are debugging.",
    ),
    "small-shm": Template(
        "warning",
        "/dev/shm has only {size_bytes:size}, so DataLoader workers and NCCL can run out of "
        "shared memory.",
        "Start the container with --shm-size=8g or --ipc=host. On Kubernetes, mount an emptyDir "
        "with medium: Memory at /dev/shm.",
    ),
    "too-many-threads": Template(
        "warning",
        "{name} is {value}, but this rank has only {share:count usable CPU}.",
        "Set {name}={share}.",
    ),
    "numa-mismatch": Template(
        "warning",
        "This rank is pinned to CPUs {cpus:ranges}, but {gpus} is on NUMA node {node}, which has "
        "none of those CPUs.",
        "Start the ranks unpinned (srun --cpu-bind=none, mpirun --bind-to none) and call "
        "hwcfg.bind(), or pin this rank to that NUMA node (numactl --cpunodebind={node}).",
    ),
    # Between ranks
    "rank-silent": Template(
        "error",
        "No answer came from {ranks}.",
        "Read those ranks' logs. Check that their nodes are up and can reach rank 0, and that "
        "they have the same hwcfg version, options and WORLD_SIZE. To check one rank alone, add "
        "--local.",
    ),
    "exchange-failed": Template(
        "error",
        "Rank {rank} cannot reach the other ranks at {address[0]}, port {address[1]}: {failure}.",
        "Check the firewall and the torch installation, or set MASTER_ADDR and MASTER_PORT to a "
        "host and port that all ranks can reach. To check each rank alone, add --local.",
    ),
    "ranks-not-compared": Template(
        "error",
        "The ranks of this job cannot connect to each other: {obstacle}.",
        "Fix that, or add --local to check each rank alone.",
    ),
    "ranks-not-compared/local": Template(
        "note",
        "Because of --local, only this rank was checked. The other ranks and the network between "
        "them were not.",
        "Remove --local to compare the ranks.",
    ),
    # The id of this finding is "odd-" followed by the name of a trait.
    "odd": Template(
        "error",
        "{label}: {value} on {nodes:first 2}, but {usual} on {usual_nodes:first 1}.",
        "Set up all nodes identically, or exclude the nodes that differ.",
    ),
    # Measurements
    "straggler": Template(
        "error",
        "{label}: {gbps:rate} GB/s on {node}, but other nodes with the same hardware reach "
        "{usual_gbps:rate} GB/s.",
        "Exclude the node, and check its memory modules, PCIe links and cooling.",
    ),
    "gpu-slow": Template(
        "error",
        "{gpus} of {node} runs a matmul at {tflops:rate} TFLOP/s, but other GPUs of the same "
        "model reach {usual_tflops:rate} TFLOP/s.",
        "Check the GPU's cooling, power limit and clocks (nvidia-smi -q), or exclude the node.",
    ),
    "gpu-best-not-compared": Template(
        "note",
        "A GPU is shared, or no sustained rate has been published for its model, so a fault that "
        "slows all such GPUs equally would go unnoticed.",
        "Compare the matmul's rate with that of a whole, idle GPU that you trust.",
    ),
    "gpu-below-best": Template(
        "warning",
        "On {count:count GPU} ({model}), a matmul reaches at most {tflops:rate} TFLOP/s, which is "
        "under half of the {best_tflops:rate} that this model is known to reach.",
        "Look for a lowered power limit, locked clocks or poor cooling (nvidia-smi -q, or amd-smi "
        "metric), and for other jobs on the same GPUs.",
    ),
    "gpu-wrong-result": Template(
        "error",
        "{gpus}: a matmul gave a wrong result.",
        "Drain the node and have the GPU tested or replaced.",
    ),
    "gpu-not-measured": Template(
        "warning",
        "{gpus}: the copy bandwidth was not measured, because {failure}.",
        "Install a CUDA Runtime that the driver supports, and run the check again.",
    ),
    "gpu-bench-failed/copies": Template(
        "error", "{gpus}: the test copies failed, because {failure}.", _FIX_BENCH_FAILURE
    ),
    "gpu-bench-failed/matmul": Template(
        "error", "{gpus}: torch's matmul failed, because {failure}.", _FIX_BENCH_FAILURE
    ),
    "node-busy": Template(
        "warning",
        "Other processes or a CPU quota slowed the CPU and RAM measurements, so they are "
        "unreliable.",
        "Look for processes left over from another job, and run the check again.",
    ),
    "slow-link": Template(
        "error",
        "All-reduces between {nodes:first 1} and any other node reach at most {gbps:rate} GB/s, "
        "but other pairs of nodes reach {usual_gbps:rate} GB/s.",
        "Exclude the node, and check its adapters, cables and switch ports.",
    ),
    "slow-link/group": Template(
        "error",
        "All-reduces among {nodes:first 2} reach at most {gbps:rate} GB/s, but other pairs of "
        "nodes reach {usual_gbps:rate} GB/s. Either these nodes share one fault, or at most one "
        "of them has a healthy link.",
        "Check the switch between them. Then run the check again with the nodes in another order.",
    ),
    "dead-link": Template(
        "error",
        "All-reduces with {nodes:first 1} failed for every partner, although the partners work "
        "with other nodes: {failure}.",
        "Exclude the node, and check its adapters, cables, switch ports and firewall.",
    ),
    "slow-pair": Template(
        "warning",
        "The all-reduce of the pair {nodes:list} reaches {gbps:rate} GB/s, but other pairs reach "
        "{usual_gbps:rate} GB/s. Neither node alone explains this.",
        "Check the switches between the two nodes, and look for traffic from other jobs.",
    ),
    "collective-failed": Template(
        "error",
        "The {backend} all-reduce over all ranks failed: {failure}.",
        f"{_DEBUG_COLLECTIVES} A large job may need a longer --timeout.",
    ),
    "collective-failed/pair": Template(
        "error", "The all-reduce of the pair {nodes:list} failed: {failure}.", _DEBUG_COLLECTIVES
    ),
    "collectives-not-run": Template(
        "error",
        "No all-reduce ran on {ranks}, because their node does not have a working GPU for each "
        "rank.",
        "Fix the GPUs, and run the check again with --bench.",
    ),
    "collectives-not-run/stopped": Template(
        "error",
        "The launcher stopped the check before the all-reduces had finished.",
        "Find the cause in the launcher's log, and run the check again.",
    ),
    "links-not-compared": Template(
        "note",
        "With only two nodes there are no other links to compare with, so a slow link would go "
        "unnoticed.",
        "Compare the bus bandwidth with the network's rated speed, or check at least three nodes.",
    ),
    "links-not-compared/domain": Template(
        "note",
        "The links of {nodes:first 2} were not compared, because no other pair of nodes has the "
        "same kind of link. Links inside a rack's NVLink domain and links between racks are "
        "compared separately.",
        "Run the check again with more nodes from each rack.",
    ),
    "links-not-compared/partners": Template(
        "note",
        "The link of {nodes:first 2} could not be tested, because every partner node had a slow "
        "or dead link.",
        "Run the check again without those partner nodes.",
    ),
}
