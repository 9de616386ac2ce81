"""What nvcc makes of the kernels. Nothing here runs them."""

import re
import subprocess

import pytest

from ..native.sass import loops_over_logits
from . import compiled

pytestmark = pytest.mark.slow

# Of wide bfloat16 rows on sm_90, by LossVariant: the instructions a logit, without statistics.
MOST_INSTRUCTIONS = {0: 17.5, 1: 61, 3: 35}


def row_kernels(kernels):
    found = {key: text for key, text in kernels.items() if "row_kernel" in key[1]}
    # Two mappings in three variants for four types, and kSmoothed for all but float64.
    assert len(found) == len({architecture for architecture, _ in kernels}) * 27 > 0
    return found


@pytest.fixture(scope="module")
def machine_code():
    return row_kernels(compiled.by_kernel(compiled.dump("-sass"), "Function : "))


def test_no_kernel_spills():
    kernels = compiled.by_kernel(compiled.dump("-res-usage"), "Function ")
    assert row_kernels(kernels)
    assert [key for key, text in kernels.items() if not re.search("STACK:0 .*LOCAL:0", text)] == []


def loads_in_flight(sass):
    """Return how many 128-bit loads are issued before each first use of what one of them loaded."""
    runs, pending = [], set()
    for instruction in re.findall(r"^\s+/\*\w{4,5}\*/(.*);", sass, re.MULTILINE):
        registers = [int(number) for number in re.findall(r"\bR(\d+)", instruction)]
        only_reads = re.search(r"\b(ST|\wSETP)", instruction)
        if pending.intersection(registers if only_reads else registers[1:]):
            runs.append(len(pending) // 4)
            pending.clear()
        if re.search(r"\bLDG?\.E\S*\.128", instruction):
            pending.update(range(registers[0], registers[0] + 4))
    return runs


def test_loads_and_stores_are_128_bits_wide_and_loads_overlap(machine_code):
    for key, sass in machine_code.items():
        wide, plain = "WideRows" in key[1], "VariantE0" in key[1]
        # Wide rows have a loop for the sums, one for the sums with statistics, and one for the
        # gradient, which stores what it loaded. Zeros take one more store.
        least = 4 if plain or not wide else 2
        # With a softcap, 16-bit rows write one pack at a time: two would spill.
        stores = 1 if re.search(r"(half|bfloat16)L\w+VariantE1", key[1]) else least
        assert len(re.findall(r" STG\.E(\.\w+)*\.128", sass)) >= (stores + 1 if wide else 1), key
        assert len(re.findall(r" LDG?\.E(\.\w+)*\.128", sass)) >= 2 * least + wide, key
        if wide and plain and "WideRowsId" not in key[1]:  # float64 waits for its arithmetic
            assert sorted(loads_in_flight(sass))[-3:] == [4, 4, 4], key


@pytest.mark.parametrize("variant", MOST_INSTRUCTIONS)
def test_instructions_a_logit(machine_code, variant):
    pattern = rf"WideRowsI13__nv_bfloat16L\w+VariantE{variant}"
    (sass,) = (x for key, x in machine_code.items() if re.search(f"sm_90.*{pattern}", str(key)))
    # The longer loops are for statistics, the entropy's gradient and a gradient aligned otherwise.
    summing, writing = loops_over_logits(sass, 2)
    assert 10 < min(summing) + min(writing) <= MOST_INSTRUCTIONS[variant]


def test_the_runtime_is_linked_statically_and_hidden():
    dynamic = subprocess.check_output(
        ["readelf", "-dW", "--dyn-syms", compiled.module()], text=True
    )
    assert "PyInit__cuda_kernels" in dynamic
    assert not re.search(r"NEEDED.*(cuda|torch)| _*cuda[A-Z]", dynamic)
