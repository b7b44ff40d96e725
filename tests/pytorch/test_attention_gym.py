"""The mask and score functions of the attn-gym package, as they are."""

import pytest
import torch
from support import assert_near, counting_calls, widened, with_gradients
from torch.nn.attention.flex_attention import create_mask

import rapt
from rapt import reference

masks, mods = (pytest.importorskip(f"attn_gym.{name}") for name in ("masks", "mods"))

B, H, S = 2, 2, 256
OFFSETS = torch.tensor([0, 70, 71, 200, S])
TILES = torch.rand(B, H, 8, 8, generator=torch.Generator().manual_seed(0)).topk(3).indices
LIVE = torch.tensor([32, 5, 32, 32, 17, 32, 1, 32])
PARENTS = [-1, *(node // 3 for node in range(S - 1))]

# The arguments of each function that makes one.
MASKS = {
    "batchify_mask_mod": (masks.causal_mask, 50),
    "generate_block_diffusion_mask": (S // 2, 8),
    "generate_dilated_sliding_window": (40, 3),
    "generate_doc_mask_mod": (masks.generate_prefix_lm_mask(9), OFFSETS),
    "generate_global_sliding_window": (9, torch.arange(S) % 100 == 3),
    "generate_jetspec_training_mask_mod": (40, 16),
    "generate_jetspec_tree_causal_mask_mod": (40, masks.build_tree_ancestor_matrix(PARENTS, "cpu")),
    "generate_morton_natten": (16, 16, 5, 5),
    "generate_natten": (16, 16, 5, 3),
    "generate_packed_causal_doc_mask_mod": (OFFSETS,),
    "generate_prefix_lm_mask": (70,),
    "generate_shared_prefix_mask_mod": (OFFSETS, torch.tensor([0, 0, 0, 3])),
    "generate_sliding_window": (70,),
    "generate_spatial_head_mask_mod": (16, 6, 40, 2, True, 8),
    "generate_sta_mask_mod_2d": ((12, 16), (8, 12), (4, 4), 40),
    "generate_sta_mask_mod_3d": ((4, 6, 8), (2, 6, 4), (2, 2, 2), 40),
    "generate_temporal_head_mask_mod": (16, 6, 40, 2),
    "generate_tiled_natten": (16, 16, 5, 5, 4, 4),
    "generate_vision_cross_attention_mask_mod": (OFFSETS.unfold(0, 2, 1), S // 4),
    "generate_vsa_mask_mod": (TILES, 32, LIVE),
}
LISTS = {
    "causal": lambda: masks.causal.create_causal_block_mask_fast(B, H, S, S, "cpu", 64),
    "vsa": lambda: masks.create_vsa_block_mask(TILES, 32, 8, LIVE),
    "vsa for flash": lambda: masks.create_vsa_flash_block_mask(TILES, 32, 8, 16, LIVE),
}


def learned(*shape):
    return torch.randn(shape, requires_grad=True)


def pairs(high, *shape):
    return torch.randint(high, (B, S, S, *shape), dtype=torch.int32)


SCORES = {
    "generate_activation_score_mod": lambda: (),
    "generate_alibi_bias": lambda: (H,),
    "generate_graphormer_edge_bias": lambda: (learned(H, 4, 5), pairs(5, 4), pairs(5)),
    "generate_graphormer_spatial_bias": lambda: (learned(H, 7), pairs(7)),
    "generate_mla_rope_score_mod": lambda: (*torch.randn(2, B, H, S, 8), H, 0.3),
    "generate_sandwich_bias": lambda: (H, S, 16),
    "generate_tanh_softcap": lambda: (2,),
    "generate_tanh_softcap approx": lambda: (2, True),
}


def test_every_function_is_here():
    makers = {x for module in (masks, mods) for x in dir(module) if x.startswith("generate_")}
    assert makers <= {*MASKS, *SCORES}


def check_mask(mask, dense):
    q, k, v = torch.randn(3, B, H, S, 8)
    expected = rapt.attention(q, k, v, layout="bhsd", mask=dense)
    assert_near(rapt.flex_attention(q, k, v, block_mask=mask), expected)


@pytest.mark.parametrize("name", MASKS)
def test_mask_functions(name):
    function = getattr(masks, name)(*MASKS[name])
    dense = create_mask(function, B, H, S, S, "cpu")
    assert 0 < dense.sum() < dense.numel()
    check_mask(rapt.create_block_mask(function, B, H, S, S, "cpu"), dense)


@pytest.mark.parametrize("name", LISTS)
def test_block_lists(name):
    mask = LISTS[name]()
    check_mask(mask, reference.expand_block_mask(mask, (B, H), torch.device("cpu")))


@pytest.mark.parametrize("name", SCORES)
def test_score_functions(name):
    make, arguments = getattr(mods, name.split()[0]), SCORES[name]()
    inputs = (learned(B, H, 40, 8), learned(B, H, 50, 8), learned(B, H, 50, 8), *arguments)

    def formula(q, k, v, *arguments):
        function = make(*arguments)
        if "mla" in name:  # It takes one position at a time.
            function = lambda x, b, h, i, j: (  # noqa: E731
                x + 0.3 * (arguments[0][b, h, i] * arguments[1][b, 0, j]).sum(-1)
            )
        return reference.attention(q, k, v, layout="bhsd", score_mod=function)[0]

    with counting_calls() as calls:
        actual = with_gradients(lambda *x: rapt.flex_attention(*x[:3], make(*x[3:])), *inputs)
    assert calls
    assert_near(actual, with_gradients(formula, *widened(inputs)))


def test_the_rotary_term_of_latent_attention_is_too_long():
    q, rope = torch.randn(1, 1, 4, 8), torch.randn(1, 1, 4, 64)
    with pytest.raises(NotImplementedError, match="row of 64"):
        rapt.flex_attention(q, q, q, mods.generate_mla_rope_score_mod(rope, rope, 1))
