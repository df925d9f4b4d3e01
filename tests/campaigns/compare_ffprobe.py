"""Frame counts and times against ffprobe's, on videos that ffmpeg makes. Both must be installed."""

import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from gazedata.video import frame_picker, open_video

VARIABLE = "-vf setpts=N/30/TB+0.02*trunc(N/3)/TB -fps_mode passthrough -enc_time_base 1/1000"
VIDEOS = {
    "h264.mp4": "-c:v libx264",
    "no-b-frames.mp4": "-c:v libx264 -bf 0 -movflags faststart",
    "fragmented.mp4": "-c:v libx264 -g 10 -movflags frag_keyframe+empty_moov",
    "ntsc.mp4": "-c:v libx264 -r 30000/1001",
    "slow.mp4": "-c:v libx264 -r 2",
    "fast.mov": "-c:v libx264 -r 240",
    "hevc.mp4": "-c:v libx265 -x265-params log-level=none",
    "ten-bit.mkv": "-c:v libx264 -pix_fmt yuv420p10le",
    "av1.mkv": "-c:v libaom-av1 -cpu-used 8",
    "variable.mp4": f"-c:v libx264 {VARIABLE}",
    "variable.mkv": f"-c:v libx264 {VARIABLE}",
    "variable.webm": f"-c:v libvpx-vp9 {VARIABLE}",
    "vp8.webm": "-c:v libvpx -auto-alt-ref 1 -lag-in-frames 16",
    "live.webm": "-c:v libvpx -live 1",
    "sound.mkv": "-c:v libx264 -map 1:a -c:a aac",
    "sound.mp4": "-c:v libx264 -map 1:a -c:a aac -movflags faststart",
    "offset.mp4": "-c:v libx264 -output_ts_offset 3.5",
    "prores.mov": "-c:v prores",
    "mjpeg.avi": "-c:v mjpeg",
    "mpeg4.avi": "-c:v mpeg4 -bf 2",
    "h264.avi": "-c:v libx264",
    "ffv1.avi": "-c:v ffv1 -map 1:a -c:a pcm_s16le",
    "camcorder.MTS": "-c:v libx264 -g 12 -map 1:a -c:a ac3 -f mpegts -mpegts_m2ts_mode 1",
    "interlaced.ts": "-c:v mpeg2video -flags +ilme+ildct -bf 2",
    "mpeg2.mpg": "-c:v mpeg2video -bf 2",
    "wmv2.wmv": "-c:v wmv2",
    "flash.flv": "-c:v libx264",
    "theora.ogv": "-c:v libtheora",
    "phone.3gp": "-c:v mpeg4",
    "animation.gif": "",
    "raw.y4m": "",
}
TRIMMED = ("h264.mp4", "hevc.mp4", "sound.mp4", "variable.mkv", "camcorder.MTS")
DAMAGED = ("h264.mp4", "no-b-frames.mp4", "mjpeg.avi", "variable.webm", "sound.mkv", "prores.mov")
CUT = ("no-b-frames.mp4", "sound.mp4", "sound.mkv", "variable.webm", "ffv1.avi", "camcorder.MTS")
CUT += ("fragmented.mp4", "flash.flv", "wmv2.wmv")


def ffmpeg(*words):
    subprocess.run(["ffmpeg", "-v", "fatal", *map(str, words)], check=True)


def ffprobe(path, entries):
    command = ["ffprobe", "-v", "quiet", "-select_streams", "v", "-of", "json", "-show_entries"]
    return json.loads(subprocess.run([*command, entries, path], capture_output=True).stdout)


def make_videos(folder):
    """Each with whether it is cut short."""
    inputs = "-f lavfi -i testsrc=s=160x120:r=30:d=2 -f lavfi -i sine=d=3 -map 0:v -pix_fmt yuv420p"
    for name, options in VIDEOS.items():
        ffmpeg(*inputs.split(), *options.split(), folder / name)
        yield folder / name, False
    for name in TRIMMED:
        ffmpeg("-ss", 0.7, "-i", folder / name, "-t", 1, "-c", "copy", folder / f"trimmed-{name}")
        yield folder / f"trimmed-{name}", False
    for name in DAMAGED:
        content = bytearray((folder / name).read_bytes())
        packet = ffprobe(folder / name, "packet=pos,size")["packets"][41]
        start, size = int(packet["pos"]) + 4 * name.endswith(("mkv", "webm")), int(packet["size"])
        content[start : start + size] = b"\xff" * size
        (folder / f"damaged-{name}").write_bytes(content)
        yield folder / f"damaged-{name}", False
    for name in CUT:
        content = (folder / name).read_bytes()
        (folder / f"cut-{name}").write_bytes(content[: len(content) * 7 // 10])
        yield folder / f"cut-{name}", True


def main():
    rights = []
    with tempfile.TemporaryDirectory() as folder:
        for path, is_cut_short in make_videos(Path(folder)):
            frames = ffprobe(path, "frame=best_effort_timestamp_time")["frames"]
            theirs_s = np.array(
                [frame.get("best_effort_timestamp_time", "nan") for frame in frames], float
            )
            with open_video(path) as video:
                ours = [(frame.number, frame.time_s, frame.image) for frame in video]
            ours_s = np.array([time_s for _, time_s, _ in ours])
            is_equal = len(ours) == len(frames) and not (np.abs(ours_s - theirs_s) > 2e-6).any()
            is_picked = all(
                np.array_equal(frame_picker(path).image(number), image)
                for number, _, image in ours[::-7]
            )
            rights.append(is_equal and is_picked and video.is_cut_short == is_cut_short)
            print(
                f"{'right' if rights[-1] else 'WRONG'} {path.name}: {len(ours)} of {len(frames)} "
                f"frames, equal {is_equal}, picked {is_picked}, lost {video.lost}, "
                f"cut short {video.is_cut_short}"
            )
    print(f"{sum(rights)} of {len(rights)} videos are right.")


if __name__ == "__main__":
    main()
