"""The kinds of incident, besides those that users' rules name."""

KINDS = (
    *("nonfinite", "skipped_steps", "grad_spike", "loss_spike", "divergence", "vanishing_gradients"),
    *("zero_learning_rate", "throughput_drop", "optimizer_reset", "activation_growth"),
    *("attention_logit_growth", "expert_collapse", "representation_collapse"),
    *("replica_divergence", "duplicate_batches", "straggler", "hang", "rank_lost"),
)
