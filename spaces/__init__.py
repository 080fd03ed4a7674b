"""The chat page and its llama.cpp runtime. The same files run at the root of a Space, without Tiwizi."""
