"""The `openai` engine: a vLLM, SGLang, llama.cpp or Ollama server that the study names."""
