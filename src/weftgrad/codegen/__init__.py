"""Internal. From a fused loop nest to source text: templates, kernel passes and renderers."""
