"""OpenAI's two generation routes, with SGLang's extensions."""
