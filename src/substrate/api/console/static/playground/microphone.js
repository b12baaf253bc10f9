// The microphone, as pieces of PCM in base64.

export const RATE = 48000;

const PROBLEMS = {
  NotAllowedError: "the browser does not let this page use the microphone",
  NotFoundError: "the browser finds no microphone",
};

/** Calls `take` with each piece, until `signal` ends. */
export async function record(take, signal) {
  if (!navigator.mediaDevices) throw new Error("a browser gives the microphone only to pages on https or localhost");
  const stream = await navigator.mediaDevices.getUserMedia({ audio: true }).catch((error) => {
    throw new Error(PROBLEMS[error.name] ?? `the microphone cannot be used: ${error.message}`);
  });
  const context = new AudioContext({ sampleRate: RATE });
  const release = () => {
    stream.getTracks().forEach((track) => track.stop());
    context.close();
  };
  if (signal.aborted) return release();
  signal.addEventListener("abort", release);
  await context.audioWorklet.addModule(new URL("capture.js", import.meta.url));
  if (signal.aborted) return;
  const mono = { numberOfOutputs: 0, channelCount: 1, channelCountMode: "explicit" };
  const capture = new AudioWorkletNode(context, "capture", mono);
  capture.port.onmessage = ({ data }) => {
    if (!signal.aborted) take(btoa(String.fromCharCode(...new Uint8Array(data.buffer))));
  };
  context.createMediaStreamSource(stream).connect(capture);
}
