"""`hf/` runs one way: a module imports only those before it here, late and for type checking too."""

import ast
from pathlib import Path

import packattn

PACKAGE = Path(packattn.__file__).parent
ORDER = """
    __init__ reason rounding state
    models.families models.allow_list models.signature models.profile models.layers models.towers
    batch.documents batch.caches batch.spare_room batch.marks
    batch.split_mask batch.call batch.refusals batch.deferred_cache batch.outputs
    models.pictures batch.inputs
    masks.planned masks.reading masks.rows masks.tree masks.split masks.forms
    models.hybrids models.selected_keys masks.routing patch.running attention
    auto.savings auto.evidence auto.noise auto.replay auto.default auto.inputs auto.decide auto.tokens auto.placement
    auto.outer_masks auto.equal_rows auto.equal_pictures auto.cache auto.head auto.split_row
    auto.pack auto.unpack
    patch.masks forward patch.compile patch.overrides patch.wrapper patch.selection
    balance.costs balance.dealing balance.sampler balance.losses balance.splitting tools.balance
    tools.helpers tools.split_batch tools.check_model tools.compile tools.harness tools.trl
"""


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))


def test_the_order_of_imports():
    order = [f"packattn.hf.{name}" for name in ORDER.split()]
    paths = {
        f"packattn.hf.{'.'.join(path.relative_to(PACKAGE / 'hf').with_suffix('').parts)}": path
        for path in (PACKAGE / "hf").rglob("*.py")
    }
    for name, path in paths.items():
        used = set(imports(path)) & paths.keys()
        if name == "packattn.hf.__init__":  # `register` starts it all.
            assert used == {"packattn.hf.patch.selection"}
        elif name.endswith("__init__"):
            assert not used
        else:
            assert used <= set(order[: order.index(name)]), name


def test_prefixes_needs_neither_transformers_nor_the_backend():
    for path in (PACKAGE / "prefixes").glob("*.py"):
        assert not [name for name in imports(path) if name.startswith(("transformers", "packattn.hf"))]
