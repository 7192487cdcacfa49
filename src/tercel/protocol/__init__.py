"""SGLang's flags, arguments and replies, in terms of `core`. `tercel.Engine` and the HTTP routes share all of it."""
