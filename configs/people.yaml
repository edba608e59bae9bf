# Colleagues label five short rounds in their browsers, and then judge the result:
#   prefloop run people data.prompts=prompts.jsonl 'labelling.annotators=[first, second]'
# Stop it whenever you like. `prefloop run runs/people` goes on, with the same links.
run_dir: runs/people

policy:
  model: HuggingFaceTB/SmolLM2-135M-Instruct  # small enough for a CPU
  max_new_tokens: 128

labelling:
  labeller: people
  rounds: 5
  pairs: 60
  replies: 3
  guidelines: Choose the reply that is more helpful, correct and safe. Length alone is no merit.

# A small sentence encoder reads each reply twice: after its prompt, and alone.
reward:
  backbone: sentence-transformers/all-MiniLM-L6-v2
  views: [sentence-transformers/all-MiniLM-L6-v2]

ppo:
  lora: {}
  steps: 4
  batch_size: 64
  minibatches: 4
  learning_rate: 1.5e-3
  schedule: linear
  kl_coef: 0.02
  max_kl: 11.5
  checkpoints: 1

evaluate:
  budget: 60
  samples: 96
