# distilgpt2 learns to continue review openings positively.
# A sentiment classifier stands in for people. PPO never sees it, only the ensemble fitted to its votes.
run_dir: demo

policy:
  model: distilbert/distilgpt2
  max_new_tokens: 20

data:
  prompts: bundled:review-openings.jsonl

labelling:
  labeller: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  rounds: 2
  pairs: 160
  replies: 3

reward:
  backbone: intfloat/e5-small-v2

ppo:
  steps: 14
  lora: {}
  learning_rate: 6.0e-4
  critic_warmup: 0
  checkpoints: 2

evaluate:
  budget: 80
  samples: 128
  max_kl: 11
