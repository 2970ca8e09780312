architecture: Qwen3MoeForCausalLM
gguf: {architecture: qwen3moe, config: {norm_topk_prob: true}}

rules:
  - match: {name: '^model$'}
    replace: {class: ktserve.operators.Trunk}

  - match: {name: '^model\.embed_tokens$'}
    replace:
      class: ktserve.operators.Embedding
      kwargs: {generate_device: cpu, out_device: cuda}

  - match: {name: '\.self_attn$'}
    replace: {class: ktserve.operators.GroupedQueryAttention}

  - match: {class: transformers.models.qwen3_moe.modeling_qwen3_moe.Qwen3MoeSparseMoeBlock}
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

  - match: {class: transformers.models.qwen3_moe.modeling_qwen3_moe.Qwen3MoeMLP}
    replace: {class: ktserve.operators.GatedMLP}
