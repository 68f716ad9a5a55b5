"""`hwcfg specs` prints the MachineSpecs of the host and one GPU."""

import argparse

from hwcfg import specs
from hwcfg._cli.render.terminal import write

EXAMPLES = (
    ("hwcfg specs > specs.yaml", "Save the specs of the host and GPU 0 as YAML."),
    ("hwcfg specs --gpu 1 --pretty", "Show the specs of the host and GPU 1 in a readable layout."),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    hardware = parser.add_argument_group("hardware")
    hardware.add_argument(
        "--gpu",
        type=int,
        default=0,
        metavar="N",
        help="the GPU's index in amd-smi or nvidia-smi (default: 0)",
    )
    output = parser.add_argument_group("output")
    output.add_argument(
        "--pretty", action="store_true", help="print a readable layout instead of YAML"
    )


def run(args: argparse.Namespace) -> int:
    if args.gpu < 0:
        raise ValueError(f"--gpu must be 0 or more, not {args.gpu}")
    machine_specs = specs.get_machine_specs(args.gpu)
    write(machine_specs.pretty_string() if args.pretty else str(machine_specs))
    return 0
