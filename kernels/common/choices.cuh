// What a pass leaves for the host, in pairs of words. Each row holds: the token and its logit; the lowest and highest logit;
// ln Σ exp(logit − highest) and padding; then `top` × (token, logit). The highest is NaN if any logit is not finite.
// `decode_choice` in src/backend/cuda/pass.rs reads them.

// The pairs before the listed tokens.
constexpr int CHOICE_HEAD = 3;
