"""Fine-tuning and evaluation of language models, each as an ordinary job."""
