// Activations that no product has fused. A value's result depends on that value alone.

// The tanh form of GELU, written as a sigmoid: (1 + tanh(y)) / 2 = 1 / (1 + exp(-2y)).
void geglu(const float* gates, const float* partners, int n, float* out) {
    for (int i = 0; i < n; i += kLanes) {
        const Floats x = load_some(gates + i, n - i);
        const Floats gelu = x / (1 + exp(x * fma(x * x, splat(-0.07135481627f), splat(-1.5957691216f))));
        store_some(out + i, n - i, gelu * load_some(partners + i, n - i));
    }
}

void soft_cap(const float* x, int n, float cap, float* out) {
    for (int i = 0; i < n; i += kLanes) {
        const Floats growth = exp(load_some(x + i, n - i) * (2 / cap));
        store_some(out + i, n - i, (growth - 1) / (growth + 1) * cap);
    }
}
