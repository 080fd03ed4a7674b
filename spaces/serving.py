"""Gradio's server settings, which the chat page shares with the review page. That one has no llama.cpp."""

from pathlib import Path
from typing import Any

import gradio as gr


def launch_blocks(page: gr.Blocks, asset_directory: Path, **server_options: Any) -> str:
    """Serve `page` in the background with the CSS and script in `asset_directory`. Return its URL."""
    # Given as `css`, the rules would be confined to the inside of Gradio's own margins.
    style, script = ((asset_directory / name).read_text(encoding="utf-8") for name in ("page.css", "page.js"))
    _, url, _ = page.launch(
        theme=gr.themes.Default(primary_hue="teal", font=["system-ui", "Noto Sans", "sans-serif"]),
        head=f"<style>{style}</style><script>{script}</script>",
        share=False,  # In a notebook, Gradio would otherwise open a public tunnel.
        footer_links=[],
        run_history=False,
        enable_monitoring=False,
        mcp_server=False,
        ssr_mode=False,
        max_file_size=1,  # The page takes no uploads.
        prevent_thread_lock=True,
        quiet=True,
        **server_options,
    )
    return url
