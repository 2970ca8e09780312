architecture: Qwen3_5MoeForCausalLM
wrappers: [Qwen3_5MoeForConditionalGeneration]
gguf: {architecture: qwen35moe, changes: [adds_one_to_norms, tiles_value_heads]}

rules:
  - match: {name: '^model$'}
    replace: {class: ktserve.operators.Trunk}

  - match: {name: '^model\.embed_tokens$'}
    replace:
      class: ktserve.operators.Embedding
      kwargs: {generate_device: cpu, out_device: cuda}

  - match: {name: '\.self_attn$'}
    replace: {class: ktserve.operators.GroupedQueryAttention}

  - match: {name: '\.linear_attn$'}
    replace: {class: ktserve.operators.GatedDeltaNet}

  - match: {class: transformers.models.qwen3_5_moe.modeling_qwen3_5_moe.Qwen3_5MoeSparseMoeBlock}
    replace: {class: ktserve.operators.MoEBlock}

  - match: {name: '\.gate$'}
    replace: {class: ktserve.operators.Router}

  - match: {name: '\.experts$'}
    replace:
      class: ktserve.operators.Experts
      kwargs: {generate_device: cpu, out_device: cuda}

  - match: {name: 'norm$'}
    replace: {class: ktserve.operators.RMSNorm}

  - match: {class: torch.nn.Linear}
    replace: {class: ktserve.operators.Linear}

  - match: {class: transformers.models.qwen3_5_moe.modeling_qwen3_5_moe.Qwen3_5MoeMLP}
    replace: {class: ktserve.operators.GatedMLP}
