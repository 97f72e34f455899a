// The SigLIP2 tower of LFM2-VL and LFM2.5-VL.
#include "lib/model/vision.h"

namespace lfm {

const VisionFamily& lfm2_vision() {
  using enum VisionPart;
  static const VisionFamily kFamily{
      .tower_type = "siglip2_vision_model",
      .gguf_projector = "lfm2",
      .processor_class = "Lfm2VlProcessor",
      .image_processor_class = "Lfm2VlImageProcessor",
      .names = {{Patches, "model.vision_tower.vision_model.embeddings.patch_embedding", "v.patch_embd"},
                {Positions, "model.vision_tower.vision_model.embeddings.position_embedding", "v.position_embd"},
                {AttentionNorm, "model.vision_tower.vision_model.encoder.layers.{}.layer_norm1", "v.blk.{}.ln1"},
                {Query, "model.vision_tower.vision_model.encoder.layers.{}.self_attn.q_proj", "v.blk.{}.attn_q"},
                {Key, "model.vision_tower.vision_model.encoder.layers.{}.self_attn.k_proj", "v.blk.{}.attn_k"},
                {Value, "model.vision_tower.vision_model.encoder.layers.{}.self_attn.v_proj", "v.blk.{}.attn_v"},
                {AttentionOut, "model.vision_tower.vision_model.encoder.layers.{}.self_attn.out_proj",
                 "v.blk.{}.attn_out"},
                {FeedForwardNorm, "model.vision_tower.vision_model.encoder.layers.{}.layer_norm2", "v.blk.{}.ln2"},
                {Up, "model.vision_tower.vision_model.encoder.layers.{}.mlp.fc1", "v.blk.{}.ffn_up"},
                {Down, "model.vision_tower.vision_model.encoder.layers.{}.mlp.fc2", "v.blk.{}.ffn_down"},
                {FinalNorm, "model.vision_tower.vision_model.post_layernorm", "v.post_ln"},
                {ProjectorNorm, "model.multi_modal_projector.layer_norm", "mm.input_norm"},
                {ProjectorUp, "model.multi_modal_projector.linear_1", "mm.1"},
                {ProjectorDown, "model.multi_modal_projector.linear_2", "mm.2"}},
      .unused_prefix = "model.vision_tower.vision_model.head.",
      .optional_level = "vision_model.",
      .image_token = "<image>",
      .start_token = "<|image_start|>",
      .end_token = "<|image_end|>",
      .tile_token = "<|img_row_{}_col_{}|>",
      .thumbnail_token = "<|img_thumbnail|>",
  };
  return kFamily;
}

}  // namespace lfm
