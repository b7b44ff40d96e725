"""The settings that the general rules of tiny_models.py cannot work out, by model type.

A dictionary changes a part's config, or with a "model_type" replaces it.
"""


def _each(names, **settings):
    return dict.fromkeys(names.split(), settings)


def _type(name, **settings):
    return dict(model_type=name, **settings)


BOTH_LAYERS = ["linear_attention", "full_attention"]
STAGES = dict(hidden_sizes=[32] * 4, depths=[1] * 4)
RESNET = _type("resnet", **STAGES, out_indices=[2, 3, 4])
DECODER = _type("bert", is_decoder=True, add_cross_attention=True)
MROPE = dict(rope_type="default", rope_theta=1e4, mrope_section=[2, 2, 4])
MAMBA = dict(mamba_n_heads=4, mamba_d_head=16, mamba_n_groups=1)
EXPERTS = dict(mlp_layer_types=["dense", "sparse"])
FOUR_OUTPUTS = dict(num_hidden_layers=4, out_indices=[1, 2, 3, 4])

# The classes to run, where the usual choice has no attention or takes another config.
MODELS = {
    "musicgen": "MusicgenForConditionalGeneration",
    "musicgen_melody": "MusicgenMelodyForConditionalGeneration",
    "pp_ocrv5_mobile_rec": "PPOCRV5MobileRecForTextRecognition",
    "pp_ocrv5_server_rec": "PPOCRV5ServerRecForTextRecognition",
    "pp_ocrv6_small_rec": "PPOCRV6SmallRecForTextRecognition",
    "qwen3_omni_moe": "Qwen3OmniMoeForConditionalGeneration",
}

# Configs that have no default, and consist of others.
PARTS = {
    "encoder-decoder": dict(encoder=_type("bert"), decoder=DECODER),
    "speech-encoder-decoder": dict(encoder=_type("wav2vec2"), decoder=DECODER),
    "vision-encoder-decoder": dict(encoder=_type("vit"), decoder=DECODER),
    "vision-text-dual-encoder": dict(vision_config=_type("vit"), text_config=_type("bert")),
    "rag": dict(question_encoder=_type("dpr"), generator=_type("bart")),
    **{
        name: dict(
            text_encoder=_type("t5"),
            audio_encoder=_type("encodec"),
            decoder=_type(f"{name}_decoder"),
        )
        for name in ("musicgen", "musicgen_melody")
    },
}

OVERRIDES = {
    # Two layers of these would have no attention, or not the kind that makes them special.
    "bamba": MAMBA | dict(attn_layer_indices=[1]),
    "deepseek_v4": dict(
        layer_types=["compressed_sparse_attention", "heavily_compressed_attention"]
    ),
    "granitemoehybrid": MAMBA | dict(layer_types=BOTH_LAYERS),
    "jamba": dict(attn_layer_period=2, attn_layer_offset=1),
    "lfm2_moe": dict(layer_types=["conv", "full_attention"]),
    "minimax_m3_vl_text": dict(
        layer_types=["full_attention", "minimax_m3_sparse"],
        num_attention_heads=4,
        num_key_value_heads=2,
    ),
    "mllama_text_model": dict(cross_attention_layers=[1]),
    "patchtsmixer": dict(self_attn=True),
    "recurrent_gemma": dict(block_types=["recurrent", "attention"]),
    # Large weights make these too sensitive to rounding.
    "lightglue": dict(initializer_range=0.06),
    "mobilebert": dict(initializer_range=0.06, normalization_type="layer_norm"),
    # It pools the first token, which under left padding must have a real one in its window.
    "pe_audio": dict(text_config=dict(local_attention=32)),
    # Convolutional networks.
    "align_vision_model": dict(width_coefficient=0.1, depth_coefficient=0.1, hidden_dim=128),
    "align": dict(projection_dim=32),
    "hgnet_v2": STAGES | dict(stem_channels=[3, 32, 32]),
    "pp_doclayout_v3": dict(x4_feat_dim=32),
    "rt_detr_resnet": STAGES,
    **_each("detr conditional_detr deformable_detr", backbone_config=RESNET),
    **_each("dab-detr table-transformer", backbone_config=RESNET),
    **_each("neucodec xcodec2", encoder_hidden_size=2, quantization_dim=64),
    "qwen2_5_omni_bigvgan": dict(upsample_initial_channel=64),
    # Sizes that depend on each other, or have no default.
    **_each("autoformer informer time_series_transformer", prediction_length=4, context_length=8),
    **_each("blip-2 instructblip", image_token_index=100, num_query_tokens=3),
    "cohere_asr_v2": dict(
        alignment_head_config=dict(word_timestamp_layer=1, word_boundary_layer=1)
    ),
    "dots3_note_text": dict(head_dim=16, sliding_window=5, per_layer_config=None),
    "hy_v4_vl_text": dict(rope_parameters=MROPE | dict(mrope_section=[1, 1, 2])),
    "layoutlmv3": dict(coordinate_size=4, shape_size=8, input_size=32),
    **_each("molmo2_adapter molmo3_adapter", vision_feature_layer=[1, 0]),
    "muse_spark_audio": dict(hidden_sizes=[32] * 4, num_hidden_layers=4),
    "qwen3_omni_moe": dict(enable_audio_output=False),
    "blt": dict(num_hidden_layers=2),
    "bridgetower": dict(hidden_size=64, text_config=dict(hidden_size=64)),
    "bridgetower_vision_model": dict(hidden_size=64),
    "chameleon": dict(vocabulary_map={"<image>": 100}),
    "cohere_compass_text": dict(rope_parameters=dict(full_attention=MROPE)),
    "dbrx": dict(attn_config=dict(rope_theta=1e4, clip_qkv=8.0)),
    "deepseek_ocr2_text": EXPERTS,
    **_each("depth_anything prompt_depth_anything zoedepth", backbone_config=FOUR_OUTPUTS),
    "depth_pro": dict(patch_size=32, intermediate_hook_ids=[1, 0]),
    "chmv2": dict(backbone_config=FOUR_OUTPUTS),
    "diffusion_gemma": dict(vision_config=_type("gemma4_vision")),
    "efficientloftr": dict(
        out_features=[32] * 4,
        num_attention_heads=2,
        rope_parameters=dict(rope_type="default", partial_rotary_factor=1.0),
    ),
    "emu3": dict(vocabulary_map={"<image>": 100, "<|extra_200|>": 101}),
    "falcon_h1": MAMBA | dict(mamba_d_ssm=64),
    "florence_vision": dict(embed_dim=[32] * 4, num_heads=[2] * 4, num_groups=[2] * 4),
    "fun_asr_nano": dict(adaptor_config=dict(intermediate_size=8)),
    "gemma3n_text": dict(intermediate_size=64, activation_sparsity_pattern=[0.0, 0.0]),
    "glm5_next_text": dict(index_kpool=2),
    "granite4_vision": dict(
        text_config=_type("granite4_vision_text"),
        deepstack_layer_map=[[-1, 0]],
        downsample_rate="1/2",
        qformer_config=_type("blip_2_qformer"),
    ),
    "inkling_vision": dict(patch_size=40, num_hidden_layers=4),
    "llama4_vision_model": dict(intermediate_size=128),
    "longcat_flash": dict(head_dim=8),
    "lw_detr_vit": dict(num_windows=1, out_indices=[1, 2]),
    "lw_detr": dict(projector_scale_factors=[1.0]),
    "mllama_vision_model": dict(intermediate_layers_indices=[0], vision_output_dim=64),
    "moonshine_streaming": dict(num_key_value_heads=2),
    "nemotron_h": dict(n_groups=1),
    **_each("paddleocr_vl_text hunyuan_vl_text", rope_parameters=MROPE),
    "pix2struct_text_model": dict(initializer_range=0.2),
    "qwen3_omni_moe_talker_text": dict(shared_expert_intermediate_size=64),
    "qwen4_exp_text": dict(
        indexer_n_heads=2,
        indexer_kv_heads=1,
        indexer_head_dim=16,
        indexer_budget=4,
        indexer_compress_ratio=2,
    ),
    "reformer": dict(axial_pos_embds_dim=[16, 16]),
    "sam2_hiera_det_model": dict(
        hidden_size=8,
        image_size=[128, 128],
        blocks_per_stage=[1, 2, 2, 1],
        embed_dim_per_stage=[8, 16, 32, 64],
        num_attention_heads_per_stage=[1, 1, 2, 2],
        global_attention_blocks=[4],
        window_size_per_stage=[4, 4, 4, 4],
    ),
    "sam2_vision_model": dict(
        backbone_channel_list=[64, 32, 16, 8], backbone_feature_sizes=[[32, 32], [16, 16], [8, 8]]
    ),
    **_each("sam2 sam2_video", prompt_encoder_config=dict(image_size=128, patch_size=16)),
    **_each(
        "sam3_tracker sam3_tracker_video",
        vision_config=dict(backbone_feature_sizes=[[16, 16], [8, 8], [4, 4]]),
    ),
    "sapiens2": dict(num_key_value_heads_per_layer=[2, 1]),
    "step3p5": dict(sliding_window=5),
    "swin": dict(embed_dim=8, num_heads=[1, 2, 2, 4], window_size=2, image_size=64, patch_size=2),
    **_each("t5gemma2_decoder t5gemma2_text", dropout_rate=0.0),
    "t5gemma2_encoder": dict(dropout_rate=0.0),
    "xclip_vision_model": dict(num_frames=2),
    "zamba": dict(
        attention_hidden_size=64,
        attention_head_dim=32,
        num_hidden_layers=3,
        layers_block_type=["hybrid", "linear_attention", "hybrid"],
    ),
    "xmod": dict(default_language="en_XX"),
}
