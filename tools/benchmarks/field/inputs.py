"""Inputs for four real solvers. Size 1 takes a second or two, and the work grows with the size.

    inputs.py NAME DIRECTORY [SIZE]

writes one program's input into DIRECTORY and prints the command to run there.
"""

import hashlib
import itertools
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

PSEUDOPOTENTIALS = "/usr/share/espresso/pseudo"


def make_environment(**variables: str) -> dict[str, str]:
    """Returns a solver's environment: one thread, none of the caller's Stowage settings, and `variables`."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("STOWAGE_")}
    return {**inherited, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", **variables}


def get_edge_length(base_length: int, size: float) -> int:
    """Returns the edge of a cube whose volume is proportional to `size`."""
    return max(2, round(base_length * float(size ** (1 / 3))))


def make_melt_input(size: float) -> str:
    """A Lennard-Jones crystal melts."""
    cells = get_edge_length(12, size)
    return f"""units lj
atom_style atomic
lattice fcc 0.8442
region box block 0 {cells} 0 {cells} 0 {cells}
create_box 1 box
create_atoms 1 box
mass 1 1.0
velocity all create 2.0 4711
pair_style lj/cut 2.5
pair_coeff 1 1 1.0 1.0
neigh_modify every 10 delay 0 check no
fix motion all nve
thermo_style custom step temp pe press
thermo_modify format line "result %d %.12g %.12g %.12g"
thermo 50
run 300
"""


def make_silicon_input(size: float) -> str:
    """Molecular dynamics of two silicon atoms, with a self-consistent field in each step."""
    points = get_edge_length(3, size)
    return f"""&control
  calculation='md', nstep=6, dt=20, pseudo_dir='{PSEUDOPOTENTIALS}', outdir='.', disk_io='none'
/
&system
  ibrav=2, celldm(1)=10.2, nat=2, ntyp=1, ecutwfc=16, nosym=.true.
/
&electrons
  conv_thr=1e-8
/
&ions
/
ATOMIC_SPECIES
Si 28.086 Si.pz-vbc.UPF
ATOMIC_POSITIONS alat
Si 0.00 0.00 0.00
Si 0.26 0.25 0.24
K_POINTS automatic
{points} {points} {points} 0 0 0
"""


def make_block_input(size: float) -> str:
    """A block with a hole, meshed with tetrahedra."""
    return f"""SetFactory("OpenCASCADE");
Box(1) = {{0, 0, 0, 1, 1, 1}};
Cylinder(2) = {{0.5, 0.5, -1, 0, 0, 3, 0.2}};
BooleanDifference(3) = {{Volume{{1}}; Delete;}}{{Volume{{2}}; Delete;}};
Mesh.MeshSizeMax = {1 / get_edge_length(24, size)};
"""


def make_cantilever_input(size: float) -> str:
    """A beam of bricks, clamped at one end and bent in several increments."""
    width = get_edge_length(7, size)
    length = 6 * width

    def get_node_id(i: int, j: int, k: int) -> int:
        return 1 + (i * (width + 1) + j) * (width + 1) + k

    face = list(itertools.product(range(width + 1), repeat=2))
    lines = ["*NODE, NSET=NALL"]
    lines += [f"{get_node_id(i, j, k)}, {i}, {j}, {k}" for i in range(length + 1) for j, k in face]
    lines.append("*ELEMENT, TYPE=C3D8, ELSET=EALL")
    bricks = itertools.product(range(length), range(width), range(width))
    for element_id, (i, j, k) in enumerate(bricks, 1):
        corners = [get_node_id(i + di, j + dj, k + dk)
                   for dk in (0, 1) for di, dj in ((0, 0), (1, 0), (1, 1), (0, 1))]
        lines.append(", ".join(map(str, [element_id, *corners])))
    for name, i in (("ROOT", 0), ("TIP", length)):
        lines += [f"*NSET, NSET={name}", *(f"{get_node_id(i, j, k)}," for j, k in face)]
    return "\n".join(lines) + """
*MATERIAL, NAME=STEEL
*ELASTIC
210000, 0.3
*SOLID SECTION, ELSET=EALL, MATERIAL=STEEL
*BOUNDARY
ROOT, 1, 3
*STEP, NLGEOM
*STATIC
0.5, 1
*CLOAD
TIP, 3, 20
*NODE PRINT, NSET=TIP
U
*END STEP
"""


@dataclass(frozen=True)
class Program:
    title: str
    command: tuple[str, ...]
    input_name: str
    input_text: Callable[[float], str]
    result_name: str = "stdout"  # The file that contains the results.
    result_prefixes: tuple[str, ...] = ("",)  # The prefixes of lines with results rather than timings.

    def write_input(self, directory: Path, size: float) -> None:
        (directory / self.input_name).write_text(self.input_text(size))

    def hash_results(self, directory: Path) -> bytes | None:
        """Returns None without results. Reads by line, because a child's peak RSS starts at its parent's."""
        digest, has_results = hashlib.sha256(), False
        with open(directory / self.result_name, errors="replace") as lines:
            for line in lines:
                if line.strip().startswith(self.result_prefixes):
                    digest.update(line.encode())
                    has_results = True
        return digest.digest() if has_results else None


PROGRAMS = {
    "lammps": Program("LAMMPS", ("lmp", "-log", "none", "-in", "melt.in"), "melt.in", make_melt_input,
                      result_prefixes=("result ",)),
    "espresso": Program("Quantum ESPRESSO", ("pw.x", "-in", "silicon.in"), "silicon.in", make_silicon_input,
                        result_prefixes=("!", "Total force")),
    "gmsh": Program("gmsh", ("gmsh", "-3", "-nt", "1", "block.geo"), "block.geo", make_block_input,
                    "block.msh"),
    "calculix": Program("CalculiX", ("ccx", "beam"), "beam.inp", make_cantilever_input, "beam.dat"),
}


def main() -> None:
    if len(sys.argv) not in (3, 4) or sys.argv[1] not in PROGRAMS:
        sys.exit(f"{__doc__}NAME is one of: {', '.join(PROGRAMS)}")
    program, directory = PROGRAMS[sys.argv[1]], Path(sys.argv[2])
    directory.mkdir(parents=True, exist_ok=True)
    program.write_input(directory, float(sys.argv[3]) if len(sys.argv) == 4 else 1)
    print(*program.command)


if __name__ == "__main__":
    main()
