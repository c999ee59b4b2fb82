// Building attention: whole, or decomposed. A mask may be FW_NONE.
#ifndef FW_GRAPH_ROUTINES_ATTENTION_H
#define FW_GRAPH_ROUTINES_ATTENTION_H

#include "graph/routine.h"

enum { FW_ATTENTION_CAUSAL = 1, FW_ATTENTION_BARE = 2 }; // attention.c says what they mean.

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

// Applies a mask and the causal flag. A bool mask puts `fill` in place of what it hides, or else -inf.
fw_value fw_hide_scores(fw_graph *graph, fw_value scores, fw_value mask, fw_value fill, uint32_t flags);

// [B, H, M, K] by [B, G, K, N], where head h reads group h / (H / G).
fw_value fw_matmul_heads(fw_graph *graph, fw_value a, fw_value b);

// What follows is shared with attention_gradient.c and flex_attention.c, whose first three operands are the
// same.

fw_value fw_build_attended(fw_graph *graph, fw_op op, fw_dims shape, const fw_value *operands, uint32_t count,
                           double scale, uint32_t flags);

// Heads go inside positions in a result, since the next thing that models do is to join them.
extern const fw_order fw_heads_inside;

// These verify the query, key and value, and the second also the mask, for a result of this shape.
void fw_require_heads(const fw_verifier *check, fw_dtype dtype, fw_dims shape);
void fw_require_attended(const fw_verifier *check, fw_dims shape);

bool fw_allows_attended_strides(const fw_graph *graph, const fw_node *node, uint32_t tensor, fw_dims strides);

// The multiply-adds of the product of the queries and the keys.
double fw_attended_work(const fw_sized *at);

// For the interpreter, where rows of queries and of keys are counted through all heads: the first key that a
// query reads; and its weights, of which the second returns how many there are.
int64_t fw_first_key_of(const fw_evaluation *at, int64_t row);
int64_t fw_weigh_keys(const fw_evaluation *at, int64_t row, double *weights);

#endif
