"""A function run's random numbers follow from its seed."""

import random
import subprocess
import sys

import numpy as np
import pytest

from hpcnb.engine.random_state import use_seeded_generators


def test_global_generators_are_seeded(run_cells):
    run_cells("""
        import random, numpy as np, scipy.stats
        from random import gauss
        from numpy.random import normal
        from scipy.stats import expon
        frozen = scipy.stats.norm(3)
        def draw_numbers():
            return [gauss(0, 1), random.random(), normal(), expon.rvs(), frozen.rvs()]
        df = hpcnb.sweep("f", draw_numbers, [0, 2**32 - 1, 2**32, 2**63 - 1])
        values = collect_values(df)
        for seed, value in zip([0, 2**32 - 1], values):
            random.seed(seed), np.random.seed(seed)
            assert value == draw_numbers()
        assert len({number for value in values for number in value}) == 20
        assert set(hpcnb.status(df)["state"]) == {"done"}
    """)


def test_library_is_seeded_and_configured_at_its_import(run_cells):
    run_cells("""
        import sys, numpy
        numpy.seterr(divide="raise")
        def draw_numbers():
            names = {"numpy", "pandas", "decimal"} & sys.modules.keys()
            import numpy as np
            return names, np.random.rand(), np.geterr()["divide"]
        expected = numpy.random.RandomState(7).rand(), "raise"
        df = hpcnb.sweep("f", draw_numbers, 7)
        assert collect_values(df, setup="true") == [(set(), *expected)]  # a new interpreter
        df = hpcnb.sweep("g", draw_numbers, 7)
        assert collect_values(df) == [({"decimal"}, *expected)]  # a template's msgspec imports it
    """)


def test_torch_is_seeded_and_configured(run_cells):
    pytest.importorskip("torch")
    run_cells("""
        import torch
        torch.set_default_dtype(torch.float64)
        def draw_numbers():
            import torch
            return torch.rand(1).item()
        torch.manual_seed(2**63 - 1)
        assert collect_values(hpcnb.sweep("f", draw_numbers, 2**63 - 1)) == [draw_numbers()]
        rng = torch.Generator()
        with pytest.raises(hpcnb.Error, match="`rng`.*manual_seed"):
            hpcnb.submit(hpcnb.sweep("g", lambda: torch.rand(1, generator=rng), 1))
    """)


def test_continued_run_draws_the_same_numbers_as_an_uninterrupted_one(run_cells):
    run_cells("""
        import random, sys, numpy as np
        from hpcnb import checkpoint
        def use_checkpoint_module():
            offset = random.random()
            draws = checkpoint.load([])
            draws.append((random.random(), np.random.rand()))
            return (offset, draws) if len(draws) == 3 else checkpoint.stop(draws)
        def use_own_file():
            with open("draws", "a") as file:
                print(random.random(), file=file)
            draws = list(map(float, open("draws")))
            return draws if len(draws) == 3 else sys.exit(85)
        df = hpcnb.sweep("a", use_checkpoint_module, 5)
        df = pd.concat([df, hpcnb.sweep("b", use_own_file, 5)])
        random.seed(5), np.random.seed(5)
        expected = [random.random() for _ in range(4)]
        pairs = list(zip(expected[1:], np.random.rand(3)))
        assert collect_values(df) == [(expected[0], pairs), expected[:3]]
    """)


CAPTURES = {
    "rng = np.random.default_rng()\ndef f(): return rng.random()": "rng",
    "rng = random.Random(1)\ndef g(): return rng.random()\ndef f(): return g()": "rng",
    "f = (lambda inner: lambda: inner.rand())(np.random.RandomState())": "inner",
    "def f(bits=np.random.PCG64()): return bits.random_raw()": "bits",
    "def f(*, source=random.Random()): return source.random()": "source",
    "state = {'a': [random.Random()]}\ndef f(): return state": "state['a'][0]",
    "state = types.SimpleNamespace(rng=random.Random())\ndef f(): return state": "state.rng",
    "class C:\n    rng = random.Random()\ndef f(): return C.rng": "C.rng",
    "class C:\n    __slots__ = 'rng',\n    def __init__(self): self.rng = random.Random()\n"
    "model = C()\ndef f(): return model": "model.rng",
    "f = functools.partial(lambda rng: 1, rng=np.random.default_rng())": "rng",
    "draw = np.random.default_rng().normal\ndef f(): return draw()": "draw",
    "draw = random.Random().random\ndef f(): return draw()": "draw",
    "import seeded\ndef f(): return seeded.draw()": "seeded.rng",
    "import seeded\ndef f(): return seeded.gauss(0, 1)": "seeded.gauss",
}


@pytest.fixture
def generator_modules(working_directory):
    template = (
        "import random\nrng = random.Random({})\nOFFSET = random.Random(1).random()\n"
        "def draw(): return rng.random()\ndef reseed(seed): rng.seed(seed)\ngauss = rng.gauss"
    )
    (working_directory / "seeded.py").write_text(template.format(0))
    (working_directory / "unseeded.py").write_text(template.format(""))


def test_captured_generator_is_rejected_by_name(run_cells, generator_modules):
    cells = [
        f"{source}\nwith pytest.raises(hpcnb.Error, match=re.escape({f'`{name}`'!r}) + '.*seed'):\n"
        "    hpcnb.submit(hpcnb.sweep('f', f, [1, 2]))\n"
        "assert set(hpcnb.status(hpcnb.sweep('f', f, 1))['state']) == {'new'}"
        for source, name in CAPTURES.items()
    ]
    run_cells("import functools, random, re, types, numpy as np", *cells)


def test_generator_that_is_reseeded_or_explicit_is_accepted(run_cells, generator_modules):
    run_cells("""
        import random, numpy as np, scipy.stats, seeded, unseeded
        rng, other_rng, system_rng = random.Random(), random.Random(), random.SystemRandom()
        distribution = scipy.stats.norm()
        distribution.random_state = np.random.RandomState(1)
        def replace_generator(seed):
            global other_rng
            other_rng = random.Random(seed)
            return other_rng.random()
        functions = [
            lambda seed: rng.seed(seed) or rng.random(),
            replace_generator,
            lambda seed: seeded.reseed(seed) or seeded.draw(),
            lambda seed: seeded.OFFSET,
            lambda seed: distribution.cdf(0),
            lambda seed: unseeded.draw() < 1 and system_rng.random() < 1,
        ]
        expected = [function(1) for function in functions] + [random.Random(4).random()]
        sweeps = [hpcnb.sweep(f"f{index}", item, 1) for index, item in enumerate(functions)]
        sweeps.append(hpcnb.sweep("g", lambda rng: rng.random(), 1, rng=[random.Random(4)]))
        assert collect_values(pd.concat(sweeps)) == expected
    """)


def test_context_manager_restores_the_previous_states():
    random.seed(1), np.random.seed(1)
    with pytest.raises(KeyError), use_seeded_generators(2):
        assert random.random() == random.Random(2).random()
        assert np.random.rand() == np.random.RandomState(2).rand()
        raise KeyError
    assert random.random() == random.Random(1).random()
    assert np.random.rand() == np.random.RandomState(1).rand()


def test_context_manager_does_not_seed_a_later_import():
    program = """
from hpcnb.engine.random_state import use_seeded_generators
with use_seeded_generators(2): pass
import numpy as np
print(np.random.rand() == np.random.RandomState(2).rand())
"""
    assert subprocess.check_output([sys.executable, "-c", program]) == b"False\n"
