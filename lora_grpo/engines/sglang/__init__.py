"""SGLang's servers: starting them, calling them and sharing work among them."""
