architecture: MiniMaxM2ForCausalLM
mlp_alias: block_sparse_moe
gguf: {architecture: minimax-m2}

rules:
  - match: {name: '^model$'}
    replace: {class: ktserve.operators.Trunk}

  - match: {name: '^model\.embed_tokens$'}
    replace:
      class: ktserve.operators.Embedding
      kwargs: {generate_device: cpu, out_device: cuda}

  - match: {name: '\.self_attn$'}
    replace: {class: ktserve.operators.GroupedQueryAttention}

  - match: {class: transformers.models.minimax_m2.modeling_minimax_m2.MiniMaxM2SparseMoeBlock}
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
