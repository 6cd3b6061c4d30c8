// The page of chromium_app.py. Only its microphone and loudspeaker are stand-ins.

const { RealtimeAgent, RealtimeSession, tool } = OpenAIAgentsRealtime;
const RATE = 24000;
// More than the browser's jitter buffer holds.
const TAIL_MS = 700;
const context = new AudioContext({ sampleRate: RATE });
const microphone = context.createMediaStreamDestination();
let session;
let spokenUntil = 0;
let playing = 0;
let words = "";

navigator.mediaDevices.getUserMedia = async () => microphone.stream;
const source = Object.getOwnPropertyDescriptor(HTMLMediaElement.prototype, "srcObject");
Object.defineProperty(HTMLMediaElement.prototype, "srcObject", {
  set(stream) {
    source.set.call(this, stream);
    if (!stream) return;
    const recorder = context.createScriptProcessor(4096, 1, 1);
    recorder.onaudioprocess = ({ inputBuffer }) => {
      const pcm = Int16Array.from(inputBuffer.getChannelData(0), (sample) => sample * 32767);
      if (playing) report("audio", btoa(String.fromCharCode(...new Uint8Array(pcm.buffer))));
    };
    context.createMediaStreamSource(stream).connect(recorder).connect(context.destination);
  },
});

function say(base64) {
  const pcm = new Int16Array(Uint8Array.from(atob(base64), (char) => char.charCodeAt(0)).buffer);
  const buffer = context.createBuffer(1, pcm.length, RATE);
  buffer.copyToChannel(Float32Array.from(pcm, (sample) => sample / 32768), 0);
  const piece = new AudioBufferSourceNode(context, { buffer });
  piece.connect(microphone);
  if (spokenUntil < context.currentTime * RATE) spokenUntil = Math.ceil((context.currentTime + 0.3) * RATE);
  piece.start(spokenUntil / RATE);
  spokenUntil += pcm.length;
}

async function connect({ apiKey, url, instructions, hasTool }) {
  const parameters = { type: "object", properties: { city: { type: "string" } }, required: ["city"] };
  const execute = ({ city }) => forecast(city);
  const weather = tool({ name: "weather", description: "Look up the weather.", parameters, strict: false, execute });
  const agent = new RealtimeAgent({ name: "Assistant", instructions, tools: hasTool ? [weather] : [] });
  session = new RealtimeSession(agent, { tracingDisabled: true });
  session.on("agent_end", (_context, _agent, text) => (words = text));
  session.on("error", (event) => report("error", JSON.stringify(event)));
  session.on("transport_event", ({ type }) => {
    if (type === "output_audio_buffer.started") playing++;
    if (type === "output_audio_buffer.cleared") report("interrupted");
    if (type === "output_audio_buffer.stopped") setTimeout(() => (playing--, report("said", words)), TAIL_MS);
  });
  await session.connect({ apiKey, url });
}

async function hangUp() {
  for (const item of session.history) if (item.role === "user") await report("heard", item.content[0].transcript);
  session.close();
}
