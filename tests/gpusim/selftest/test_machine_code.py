"""The check of the machine code finds a real fault of ptxas and each planted one, and passes the same code without."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[1]))

import machine_code

SUMS = "{" + ", ".join(f"%s{index}" for index in range(32)) + "}"


def product(half, pending):
    """Only a copy of the left operand is in flight, and the other half's wait is what frees that copy."""
    copies = "".join(f"mov.b32 %b{index}, %a{index};\n" for index in range(4 * half, 4 * half + 4))
    left = ", ".join(f"%b{index}" for index in range(4 * half, 4 * half + 4))
    return f"""{copies}
        wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {SUMS}, {{{left}}}, %right, 1, 1, 1, 1;
        wgmma.commit_group.sync.aligned;
        wgmma.wait_group.sync.aligned {pending};"""


def assemble(folder, pending):
    """A loop of two products whose left operands are in registers. The PTX is right whatever stays pending."""
    clear = "".join(f"mov.f32 %s{index}, 0f00000000;\n" for index in range(32))
    store = "".join(f"st.global.f32 [%at + {4 * index}], %s{index};\n" for index in range(32))
    (folder / "loop.ptx").write_text(f"""
        .version 8.0
        .target sm_90a
        .address_size 64
        .entry loop(.param .u64 memory, .param .u64 right, .param .u32 steps) .reqntid 128 .maxnreg 64 {{
        .reg .f32 %s<32>;
        .reg .b32 %a<8>, %b<8>, %steps, %thread;
        .reg .b64 %at, %right;
        .reg .pred %more;
        setmaxnreg.inc.sync.aligned.u32 96;
        ld.param.u64 %at, [memory];
        ld.param.u64 %right, [right];
        ld.param.u32 %steps, [steps];
        mov.u32 %thread, %tid.x;
        mad.wide.u32 %at, %thread, 128, %at;
        {clear}
        again:
        .pragma "nounroll";
        ld.global.v4.b32 {{%a0, %a1, %a2, %a3}}, [%at];
        ld.global.v4.b32 {{%a4, %a5, %a6, %a7}}, [%at + 16];
        {product(0, pending)}
        {product(1, pending)}
        add.u64 %at, %at, 16384;
        sub.u32 %steps, %steps, 1;
        setp.ne.u32 %more, %steps, 0;
        @%more bra again;
        wgmma.wait_group.sync.aligned 0;
        {store}
        ret;
        }}""")
    subprocess.run([machine_code.tool("ptxas"), "-arch=sm_90a", "loop.ptx", "-o", "loop.cubin"], cwd=folder, check=True)
    return folder / "loop.cubin"


def faults(listing):
    (kernel,) = machine_code.read_kernels(listing)
    return "\n".join(machine_code.check_kernel(kernel))


def command(path):
    return subprocess.run([sys.executable, machine_code.__file__, path], capture_output=True, text=True)


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    (listing,) = machine_code.listings(assemble(tmp_path_factory.mktemp("ptxas"), pending=0))
    return listing


def test_ptxas_overwrites_a_left_operand_that_is_in_flight(tmp_path):
    """It drops the copies: https://github.com/triton-lang/triton/issues/9433."""
    version = subprocess.check_output([machine_code.tool("ptxas"), "--version"], text=True)
    if tuple(map(int, re.search(r"release (\d+)\.(\d+)", version).groups())) >= (13, 3):
        pytest.skip("this ptxas is mended")
    ended = command(assemble(tmp_path, pending=1))
    assert ended.returncode == 1 and re.search("LDG.* while a wgmma that uses it is in flight", ended.stdout)


def test_the_command_passes_sound_code_and_fails_where_it_finds_none(tmp_path):
    assert command(tmp_path).returncode == 1
    assemble(tmp_path, pending=0)
    ended = command(tmp_path)
    assert ended.returncode == 0 and "checked 1 kernels" in ended.stdout


def then(instruction):
    """A replacement that adds an instruction."""
    return rf"\g<0>\n /*0*/ {instruction} ;"


PRODUCT = r"HGMMA\S+ R24, (R\d+).*;"
IN_FLIGHT = "while a wgmma that uses it is in flight"
PLANTED = {
    "no wait": (r"WARPGROUP.DEPBAR.LE gsb0, 0x0", "NOP", f"STG.*{IN_FLIGHT}"),
    "a wait that leaves one group": (r"gsb0, 0x0", "gsb0, 0x1", f"STG.*{IN_FLIGHT}"),
    "a wait that may be skipped": (r"WARPGROUP.DEPBAR", "@P0 WARPGROUP.DEPBAR", f"STG.*{IN_FLIGHT}"),
    "no commit": (r", gsb0 ;", " ;", f"STG.*{IN_FLIGHT}"),
    "sums that overlap others": (PRODUCT, then("HGMMA.64x32x16.F32 R32, gdesc[UR4], R32, gsb0"), IN_FLIGHT),
    "sums as a left operand": (PRODUCT, then("HGMMA.64x64x16.F32 R24, R28, gdesc[UR4], R24, gsb0"), IN_FLIGHT),
    "the last of the sums is read": (PRODUCT, then("FSETP.GT.AND P1, PT, R55, RZ, PT"), f"FSETP.*{IN_FLIGHT}"),
    "a left operand is written": (PRODUCT, then(r"SHFL.IDX PT, \1, R0, RZ, 0x1f"), f"SHFL.*{IN_FLIGHT}"),
    "too few registers taken": (r"(TRY_ALLOC.CTAPOOL \w+), 0x60", r"\1, 0x30", "HGMMA.* the warp has 48"),
    "registers given up": (r"WARPGROUP.ARRIVE", "USETMAXREG.DEALLOC.CTAPOOL 0x28", "the warp has 40"),
    "a register before it is granted": ("TRY_ALLOC.*;", then("MOV R64, RZ"), "R64, and the warp has 64"),
    "a product that no path reaches": (r"WARPGROUP.ARRIVE", "EXIT", "found no path"),
}


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_is_found(sound, name):
    old, new, report = PLANTED[name]
    assert not faults(sound)
    assert re.search(report, faults(re.sub(old, new, sound)))


@pytest.mark.parametrize("read", [r"STS [R0], \1", r"MOV R0, \1", r"ISETP.GT.AND P1, PT, \1, RZ, PT"])
def test_a_left_operand_may_be_read(sound, read):
    changed, count = re.subn(PRODUCT, then(read), sound)
    assert count == 2 and not faults(changed)


def test_every_target_of_an_indirect_branch_is_followed(sound):
    """Triton's warps choose their partitions with one."""
    branch = r'BRX R2 -0x10 (*"BRANCH_TARGETS .first,.second"*);\n.second:\n /*0*/ MOV R{}, RZ ;\n.first:\n /*0*/ EXIT'
    assert not faults(re.sub("EXIT", branch.format(95), sound))
    assert "uses R96" in faults(re.sub("EXIT", branch.format(96), sound))
