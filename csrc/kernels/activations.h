// Activations that no product has fused. A value's result depends on that value alone.

// Returns x * sigmoid(gate).
INLINE Floats gated(Floats x, Floats gate) { return x / (1 + exp(-gate)); }

void swiglu(const float* gates, const float* partners, int n, float* out) {
    for (int i = 0; i < n; i += kLanes) {
        const Floats gate = load_some(gates + i, n - i);
        store_some(out + i, n - i, gated(gate, gate) * load_some(partners + i, n - i));
    }
}

// The tanh form of GELU, written as a sigmoid: (1 + tanh(y)) / 2 = 1 / (1 + exp(-2y)).
void geglu(const float* gates, const float* partners, int n, float* out) {
    for (int i = 0; i < n; i += kLanes) {
        const Floats x = load_some(gates + i, n - i);
        const Floats gelu = x / (1 + exp(x * fma(x * x, splat(-0.07135481627f), splat(-1.5957691216f))));
        store_some(out + i, n - i, gelu * load_some(partners + i, n - i));
    }
}

void clamped_swiglu(const float* gates, const float* partners, int n, float limit, float alpha, float* out) {
    for (int i = 0; i < n; i += kLanes) {
        const Floats gate = clamp(load_some(gates + i, n - i), -kInfinity, limit);
        const Floats partner = clamp(load_some(partners + i, n - i), -limit, limit);
        store_some(out + i, n - i, (partner + 1) * gated(gate, gate * alpha));
    }
}

void sigmoid_gate(const float* x, int n, const float* gates, bool one_gate, float* out) {
    for (int i = 0; i < n; i += kLanes) {
        const Floats gate = one_gate ? splat(*gates) : load_some(gates + i, n - i);
        store_some(out + i, n - i, gated(load_some(x + i, n - i), gate));
    }
}

void soft_cap(const float* x, int n, float cap, float* out) {
    for (int i = 0; i < n; i += kLanes) {
        const Floats growth = exp(load_some(x + i, n - i) * (2 / cap));
        store_some(out + i, n - i, (growth - 1) / (growth + 1) * cap);
    }
}
