"""SGLang's native API, which `tercel.Engine` also speaks."""
