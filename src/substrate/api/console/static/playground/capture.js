// Runs on the audio thread, and posts the microphone's sound as 16-bit samples, a tenth of a second at a time.

registerProcessor("capture", class extends AudioWorkletProcessor {
  samples = new Int16Array(sampleRate / 10);
  count = 0;

  process([[channel = []]]) {
    for (const sample of channel) {
      this.samples[this.count++] = Math.max(-1, Math.min(sample, 1)) * 32767;
      if (this.count === this.samples.length) {
        this.port.postMessage(this.samples);
        this.count = 0;
      }
    }
    return true;
  }
});
