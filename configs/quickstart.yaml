# distilgpt2 learns to continue review openings positively.
# A sentiment classifier stands in for people. PPO never sees it, only the ensemble fitted to its votes.
run_dir: demo

policy:
  model: distilbert/distilgpt2
  max_new_tokens: 20

data:
  prompts: bundled:review-openings.jsonl

# 2 × 160 comparisons to learn from, and 80 labels to pick and check the result.
labelling:
  labeller: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  rounds: 2
  pairs: 160
  replies: 3

reward:
  backbone: intfloat/e5-small-v2

ppo:
  steps: 18
  lora: {}
  learning_rate: 4.0e-4
  kl_coef: 0.08
  max_kl: 8.5
  critic_warmup: 0
  unfinished_penalty: -1.5  # a review should go on, and not stop at its first word of praise
  checkpoints: 1

evaluate:
  budget: 80
  samples: 128
