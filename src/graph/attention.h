// Building attention: whole, or decomposed. A mask may be FW_NONE.
#ifndef FW_GRAPH_ATTENTION_H
#define FW_GRAPH_ATTENTION_H

#include "graph/build.h"

fw_value fw_attention(fw_graph *graph, fw_value query, fw_value key, fw_value value, fw_value mask,
                      double scale, uint32_t flags);

// Those of the query, the key and the value. The operands are those of an `attention_gradient`.
void fw_attention_gradients(fw_graph *graph, const fw_value operands[5], double scale, uint32_t flags,
                            fw_value gradients[3]);

// Attention decomposed, for what a target's own routine does not cover: the masked scores [B, H, L, S] in
// the register type, and their softmax, in which a row that sees no key is zero.
fw_value fw_attention_scores(fw_graph *graph, fw_value query, fw_value key, fw_value mask, double scale,
                             uint32_t flags);
fw_value fw_attention_weights(fw_graph *graph, fw_value scores);

// [B, H, M, K] by [B, G, K, N], where head h reads group h / (H / G).
fw_value fw_matmul_heads(fw_graph *graph, fw_value a, fw_value b);

#endif
