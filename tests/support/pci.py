"""Builds PCI trees as sysfs shows them, either synthetic or from the output of lspci."""

import re

from support.roots import write_files

NVIDIA_GPU = {"vendor": "0x10de", "class": "0x030200"}


def add_device(root, path, node=-1, *, adapter=None, **files):
    """Writes a PCI device's sysfs files and links, and returns its address.

    `path` is the device's folder below sys/devices, such as "pci0000:00/0000:00:01.1/0000:01:00.0".
    """
    address = path.rpartition("/")[2]
    files = {"numa_node": node} | files
    write_files(root, {f"sys/devices/{path}/{name}": text for name, text in files.items()})
    links = {f"sys/bus/pci/devices/{address}": f"../../../devices/{path}"}
    if adapter:
        links[f"sys/class/infiniband/{adapter}"] = f"../../devices/{path}/infiniband/{adapter}"
        links[f"sys/devices/{path}/infiniband/{adapter}/device"] = f"../../../{address}"
    for link, target in links.items():
        (root / link).parent.mkdir(parents=True, exist_ok=True)
        (root / link).symlink_to(target)
    return address


def behind_switch(bus, port):
    """Returns the path of the device on one port of a switch that is alone on root bus `bus`."""
    hops = [f"{bus:02x}:01", f"{bus + 1:02x}:00", f"{bus + 2:02x}:{port:02x}"]
    hops.append(f"{bus + 3 + port:02x}:00")
    return "/".join([f"pci0000:{bus:02x}", *(f"0000:{hop}.0" for hop in hops)])


def from_lspci_tree(text):
    """Parses `lspci -tv` into {path: description}. Each bus is drawn to the right of its bridge."""
    devices, buses = {}, []  # each open bus: its column, path and number
    item = re.compile(r"\[0000:(\w\w)\]|(\w\w\.\d)(?:-\[(\w\w)(?:-\w\w)?\]|  (.*))")
    for line in text.splitlines():
        for found in item.finditer(line):
            root_bus, slot, secondary, description = found.groups()
            buses = [bus for bus in buses if bus[0] < found.start()]
            if root_bus:
                buses.append((found.start(), f"pci0000:{root_bus}", root_bus))
                continue
            path = f"{buses[-1][1]}/0000:{buses[-1][2]}:{slot}"
            if secondary:
                buses.append((found.start(), path, secondary))
            else:
                devices[path] = description
    return devices


def from_lspci_verbose(text):
    """Parses `lspci -vvv` into {path: (description, NUMA node)}. Bridges precede their buses."""
    devices, bridges = {}, {}
    for block in text.strip().split("\n\n"):
        slot, _, description = block.partition("\n")[0].partition(" ")
        path = f"{bridges.get(slot[:2], f'pci0000:{slot[:2]}')}/0000:{slot}"
        if secondary := re.search(r"secondary=(\w\w)", block):
            bridges[secondary[1]] = path
        node = re.search(r"NUMA node: (\d+)", block)
        devices[path] = description, int(node[1]) if node else -1
    return devices
