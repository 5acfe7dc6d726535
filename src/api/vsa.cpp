// Entry points for Video Sparse Attention, which joins its own kernel to a top-k and an attention
// call.
#include "src/api/needs.hpp"
#include "src/api/video_attention.hpp"
#include "src/core/attend.hpp"

using namespace mla;
using namespace mla::api;

namespace {

// Shares out the workspace, if there is one, and returns its size. Attention's own part is first.
size_t place_video(const Context& context, VideoAttention& video, void* workspace) {
  WorkspaceArrays arrays(workspace, workspace_bytes(context, video.sparse()));
  video.place(arrays);
  return arrays.bytes();
}

}  // namespace

mla_status mla_vsa_query(mla_context* context, const mla_vsa_args* args, mla_call_info* info) {
  return guarded(__func__, [&] {
    const Context& ctx = open(context);
    const mla_vsa_args a = read_struct("args", args);
    VideoAttention video(ctx, a, false);
    answer_query(ctx, video.sparse(), a.kernel, 0, place_video(ctx, video, nullptr), info);
  });
}

mla_status mla_vsa(mla_context* context, const mla_vsa_args* args, void* stream) {
  return guarded(__func__, [&] {
    const Context& ctx = open(context);
    const mla_vsa_args a = read_struct("args", args);
    VideoAttention video(ctx, a, true);
    const Kernel& attention = ctx.select(video.sparse(), a.kernel);
    const Steps<Vsa>& own = ctx.select(video.whole()).on<Vsa>();
    if (a.batch == 0) return;
    require_buffer("mla_vsa_query", "workspace", a.workspace, a.workspace_bytes,
                   place_video(ctx, video, nullptr));
    place_video(ctx, video, a.workspace);

    const DeviceScope scope(ctx.device(), stream);
    video.choose_blocks(stream);
    attend(ctx, attention, video.sparse(), {nullptr, a.workspace}, stream);
    own.combine(video.whole(), ctx.device(), stream);
  });
}
