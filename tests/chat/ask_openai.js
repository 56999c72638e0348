import { ask } from "../../examples/chat/recipes/openai.js";

const pieces = await Array.fromAsync(ask(process.argv[2], "mock", "Where do rivers go?"));
console.log(JSON.stringify(pieces.join("")));
